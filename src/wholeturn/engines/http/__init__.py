"""What the engines that are HTTP servers have in common. `engines/remote.py` puts it together.

client.py          what each kind of server must supply, as `vllm/client.py` and `llama/client.py` do
checking.py        keeps to a grammar with as few masks as possible, or none
connection.py      HTTP and event streams
discovery.py       follows the addresses of a host name
server_process.py  starts a server on a private socket; reaper.py ends it if we are killed
"""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable


@dataclass(frozen=True, slots=True)
class Upstream:
    """A server that someone else runs."""

    url: str  # or unix:PATH
    api_key: str | None = field(default=None, repr=False)
    max_num_seqs: int | None = None
    ip: str | None = None  # one of the host's addresses, if it has several


@runtime_checkable
class Launch(Protocol):
    """How to start a server of our own."""

    @property
    def name(self) -> str: ...

    @property
    def max_num_seqs(self) -> int | None: ...

    @property
    def environment(self) -> dict[str, str]: ...

    def command(self, socket_path: str) -> list[str]: ...

    def without_hook(self) -> "Launch | None":
        """The same server without our hook, to start instead if this one listens but cannot serve us."""


@runtime_checkable
class SharedUpstream(Protocol):
    """A server that another process of ours supervises."""

    async def locate(self) -> tuple[Upstream, int]:
        """Wait until it runs. Returns where, and how often it has been restarted."""

    def restart(self, restarts: int) -> None:
        """Ask for a restart, unless there has been one since that count."""
