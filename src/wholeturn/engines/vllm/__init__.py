"""vLLM as an engine, reached through /v1/completions with token ids.

client.py    one server's interface; bounds.py keeps from it what would kill it
images.py    the other route, which takes images with the ids
launcher.py  `vllm serve`, with our scheduler class if that vLLM can take it
hook.py      that class: the only code that imports vLLM's internals; masks.py is its logic
wire.py      what the client and the hook send each other
"""

import sys
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class VllmLaunch:
    """How to start `vllm serve`."""

    arguments: tuple[str, ...]  # for `vllm serve`: the model, then engine flags
    max_num_seqs: int | None = None
    python: str = sys.executable  # an interpreter that has both vLLM and wholeturn
    hook: bool = True
    images: bool = False  # open the routes for them, which older releases lack
    name = "vLLM"

    @property
    def environment(self) -> dict[str, str]:
        return {}

    def command(self, socket_path: str) -> list[str]:
        module = "wholeturn.engines.vllm.launcher" if self.hook else "vllm.entrypoints.cli.main"
        return [
            *(self.python, "-P", "-m", module, "serve", *self.arguments),
            *("--uds", socket_path, "--disable-uvicorn-access-log", "--enable-prompt-tokens-details"),
            *["--enable-scale-out"] * self.images,
        ]

    def without_hook(self) -> "VllmLaunch | None":
        return replace(self, hook=False) if self.hook else None
