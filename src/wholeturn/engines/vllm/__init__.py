"""vLLM as an engine: `vllm serve` with our scheduler class, reached through /v1/completions with token ids.

engine.py   supervises a server, and turns its failures into typed errors
client.py   one server's HTTP interface
process.py  starts a server on a private socket; keeper.py sees that it does not outlive us
wire.py     what the two sides send each other
hook.py     runs inside vLLM, and is the only code that imports it; masks.py is its logic
"""

import sys
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Launch:
    """Start a vLLM of our own."""

    arguments: tuple[str, ...]  # for `vllm serve`: the model, then engine flags
    max_num_seqs: int | None = None
    python: str = sys.executable  # an interpreter that has both vLLM and wholeturn


@dataclass(frozen=True, slots=True)
class Upstream:
    """Attach to a vLLM that someone else runs."""

    url: str  # or unix:PATH
    api_key: str | None = field(default=None, repr=False)
    max_num_seqs: int | None = None
