"""Which servers stand behind the `--upstream` addresses now."""

import asyncio
import socket
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from wholeturn.engines.http import Upstream

_LOOKUP_TIMEOUT_S = 5.0


class Discovery:
    """A host name with several addresses, as a headless Kubernetes service has, is one server at each."""

    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self._addresses: dict[Upstream, list[str]] = {upstream: [] for upstream in upstreams}

    async def servers(self) -> dict[str, Upstream]:
        """By a name for logs and metrics. After a failed look-up, an upstream keeps its servers."""
        await asyncio.gather(*map(self._look_up, self._addresses))
        found: dict[str, Upstream] = {}
        for upstream, addresses in self._addresses.items():
            found |= {f"{upstream.url} ({ip})": replace(upstream, ip=ip) for ip in addresses}
            found |= {} if addresses else {upstream.url: upstream}
        return found

    async def _look_up(self, upstream: Upstream) -> None:
        if upstream.url.startswith("unix:"):
            return
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                host, loop = urlsplit(upstream.url).hostname, asyncio.get_running_loop()
                records = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return
        # A server with an IPv4 and an IPv6 address is one server, so only one family counts.
        by_family = (
            sorted({str(record[4][0]) for record in records if record[0] == family})
            for family in (socket.AF_INET, socket.AF_INET6)
        )
        addresses = max(by_family, key=len)
        if len(addresses) > 1 or self._addresses[upstream]:
            self._addresses[upstream] = addresses
