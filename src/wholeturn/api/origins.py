"""Keeps web pages away from a server that has no API key.

Any page can make its visitor's browser send a POST to loopback. It can also point its own host name at
127.0.0.1, and then read the answers. The first shows in the header `Origin`, and the second in `Host`.
"""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers

from wholeturn.core.errors import RequestError
from wholeturn.core.http import HttpOptions
from wholeturn.protocol.body import shown

_LOCAL_DOMAINS = (".localhost", ".internal")  # reserved, so that no stranger can own a name in them


class ForeignOrigin(RequestError):
    """The request comes from a web page, or under a host name, that the operator has not allowed."""

    status = 403
    code = "forbidden_origin"


class OriginCheck:
    """The check of a request's `Origin` and `Host`."""

    def __init__(self, options: HttpOptions) -> None:
        self._origins = set(options.allowed_origins)
        self._hosts = {"", "localhost", *map(_name, (socket.gethostname(), *options.allowed_hosts))}

    def check(self, headers: Headers, local_address: tuple[str, int | None] | None) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # On other interfaces, clients know the server by names that we cannot list.
        if local_address and _is_loopback(local_address[0]) and not self._allows_host(_name(host)):
            raise ForeignOrigin(
                f"Host: {shown(host)} is not a name of this machine. Allow it with --allowed-hosts, "
                "or require a key with --api-key."
            )
        if origin is None or self._origins & {origin, "*"}:
            return
        # A proxy may have rewritten `Host`. No page can forge these other two headers.
        own = origin.partition("://")[2] in (host, headers.get("x-forwarded-host"))
        if not (own or headers.get("sec-fetch-site") == "same-origin"):
            raise ForeignOrigin(
                f"Origin: pages from {shown(origin)} may not use this server. See --allowed-origins."
            )

    def _allows_host(self, name: str) -> bool:
        return bool(self._hosts & {name, "*"} or name.endswith(_LOCAL_DOMAINS) or _address(name))


def _name(host: str) -> str:
    """A host without its port, brackets and final dot."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name.removeprefix("::ffff:"))  # how a socket for both IP versions writes IPv4
    return bool(address and address.is_loopback)
