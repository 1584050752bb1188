"""Gets an image from a URL or a local file, if the operator allows that place. By default none is."""

import asyncio
import os
import stat
from functools import cache
from pathlib import Path
from ssl import SSLContext
from urllib.parse import unquote, urlsplit

import httpx

from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.images.decoding import too_many_bytes

_MAX_REDIRECTS = 5
_SEND_DATA = "send it as a data URL"
# Not compressed, so that what is counted is what is kept. Some hosts refuse a library's default name.
_HEADERS = {"accept-encoding": "identity", "user-agent": "wholeturn"}


async def fetch(url: str, media: MediaOptions, limits: Limits) -> bytes:
    """No refusal repeats the URL, whose query may hold a signature."""
    scheme = url[:8].partition(":")[0].lower()
    try:
        async with asyncio.timeout(limits.image_fetch_timeout_s):
            if scheme in ("http", "https"):
                return await _download(httpx.URL(url), media, limits)
            if scheme == "file":
                return await asyncio.to_thread(_read, url, media, limits)
    except TimeoutError:
        raise RequestError(
            f"the image did not arrive within {limits.image_fetch_timeout_s:g} s (--image-fetch-timeout-s)"
        ) from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
        raise RequestError(f"the image could not be fetched ({type(error).__name__})") from None
    raise RequestError(
        "the image should be a URL that starts with data:, http:, https: or file:, "
        "such as data:image/png;base64,..."
    )


async def _download(url: httpx.URL, media: MediaOptions, limits: Limits) -> bytes:
    _check_host(url, media, "is at")
    async with httpx.AsyncClient(
        headers=_HEADERS, timeout=None, verify=await asyncio.to_thread(_tls)
    ) as client:
        for _ in range(_MAX_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if response.next_request is None:
                    return await _body(response, limits)
                url = response.next_request.url
            _check_host(url, media, "redirects to")
    raise RequestError(f"the image's URL redirects more than {_MAX_REDIRECTS} times")


@cache
def _tls() -> SSLContext:
    return httpx.create_ssl_context()


def _check_host(url: httpx.URL, media: MediaOptions, verb: str) -> None:
    """On the parsed URL that the client will use, so that the two cannot read it differently."""
    allowed = {domain.lower() for domain in media.allowed_media_domains}
    if url.scheme not in ("http", "https") or allowed.isdisjoint((url.host, url.raw_host.decode())):
        raise RequestError(
            f"the image {verb} {url.host[:100]!r}, which this server may not fetch from "
            f"(--allowed-media-domains): {_SEND_DATA}"
        )
    if (url.port or 0) not in range(1 << 16):
        raise RequestError("the image's URL has no valid port")


async def _body(response: httpx.Response, limits: Limits) -> bytes:
    if response.status_code != 200:
        raise RequestError(f"the image's host answered with status {response.status_code}")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > limits.max_image_bytes:
            raise too_many_bytes(limits)
    return bytes(body)


def _read(url: str, media: MediaOptions, limits: Limits) -> bytes:
    parts, folder = urlsplit(url), media.allowed_local_media_path
    host = "" if parts.netloc == "localhost" else parts.netloc
    path = Path(os.path.realpath(unquote(host + parts.path))) if folder else None
    if not (path and folder and path.is_relative_to(Path(folder).expanduser().resolve())):
        raise RequestError(
            f"the image is a file that this server may not open (--allowed-local-media-path): {_SEND_DATA}"
        )
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise RequestError("the image's path is not a plain file")
        with path.open("rb") as file:
            data = file.read(limits.max_image_bytes + 1)
    except OSError as error:
        raise RequestError(f"the image's file cannot be read ({error.strerror})") from None
    if len(data) > limits.max_image_bytes:
        raise too_many_bytes(limits)
    return data
