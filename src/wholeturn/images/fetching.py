"""Gets an image from a URL or a local file, if the operator allows that place. By default none is."""

import asyncio
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.images.decoding import too_many_bytes

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_ESCAPED = re.compile("[!-~]+")
_SEND_DATA = "send it as a data URL"
# Not compressed, so that what is counted is what is kept. Some hosts refuse a library's default name.
_HEADERS = {"accept-encoding": "identity", "user-agent": "wholeturn"}


async def fetch(url: str, media: MediaOptions, limits: Limits) -> bytes:
    """The bytes at `url`. No refusal repeats the URL, whose query may hold a signature."""
    scheme = url[:8].partition(":")[0].lower()
    try:
        async with asyncio.timeout(limits.image_fetch_timeout_s):
            if scheme in ("http", "https"):
                return await _download(url, media, limits)
            if scheme == "file":
                return await asyncio.to_thread(_read, url, media, limits)
    except TimeoutError:
        raise RequestError(
            f"the image did not arrive within {limits.image_fetch_timeout_s:g} s (--image-fetch-timeout-s)"
        ) from None
    except (aiohttp.ClientError, ValueError, OverflowError) as error:
        raise RequestError(f"the image could not be fetched ({type(error).__name__})") from None
    raise RequestError(
        "the image should be a URL that starts with data:, http:, https: or file:, "
        "such as data:image/png;base64,..."
    )


async def _download(address: str, media: MediaOptions, limits: Limits) -> bytes:
    async with aiohttp.ClientSession(
        headers=_HEADERS, timeout=aiohttp.ClientTimeout(), auto_decompress=False
    ) as client:
        for redirects in range(_MAX_REDIRECTS + 1):
            # A URL that is already escaped is sent as it stands, or its signature would not match.
            url = URL(address, encoded=bool(_ESCAPED.fullmatch(address)))
            host = _allowed_host(url, media, "redirects to" if redirects else "is at")
            proxy = None if proxy_bypass(host) else getproxies().get(url.scheme)
            async with client.get(url, proxy=proxy, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    return await _body(response, limits)
                address = urljoin(address, response.headers["location"])
    raise RequestError(f"the image's URL redirects more than {_MAX_REDIRECTS} times")


def _allowed_host(url: URL, media: MediaOptions, verb: str) -> str:
    """Check the parsed URL that the client will use, so that the two cannot read it differently."""
    host, allowed = (url.raw_host or "").lower(), {domain.lower() for domain in media.allowed_media_domains}
    if url.scheme not in ("http", "https") or allowed.isdisjoint((host, url.host)):
        raise RequestError(
            f"the image {verb} {host[:100]!r}, which this server may not fetch from "
            f"(--allowed-media-domains): {_SEND_DATA}"
        )
    return host


async def _body(response: aiohttp.ClientResponse, limits: Limits) -> bytes:
    if response.status != 200:
        raise RequestError(f"the image's host answered with status {response.status}")
    body = bytearray()
    async for chunk in response.content.iter_any():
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
