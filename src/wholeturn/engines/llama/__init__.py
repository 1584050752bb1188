"""llama.cpp as an engine: `llama-server`, reached through /completion with token ids.

client.py        one server's interface
characters.py    the tokens that it keeps back or refuses, because they are only part of a character
slots.py         keeps tenants' prompts apart
kv_semaphore.py  keeps requests from overflowing a context that they share
"""

from dataclasses import dataclass

PROGRAM = "llama-server"
HOW_TO_INSTALL = (
    "Install llama.cpp with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, "
    "or take a build from https://github.com/ggml-org/llama.cpp/releases, and put it on the PATH"
)


@dataclass(frozen=True, slots=True)
class LlamaLaunch:
    """How to start `llama-server`."""

    program: str
    arguments: tuple[str, ...]  # its own flags
    file: str = ""  # the weights, once they are on this machine
    keyed: bool = False  # requests bring API keys, whose prompts must stay apart
    name = PROGRAM
    max_num_seqs = None  # it says how many slots it has

    @property
    def environment(self) -> dict[str, str]:
        """Its cache of prompts in RAM serves every slot. Releases that have none ignore the variable."""
        return {"LLAMA_ARG_CACHE_RAM": "0"} if self.keyed else {}

    def command(self, socket_path: str) -> list[str]:
        # We render the prompt, so it need not understand the model's template.
        ours = ("--host", socket_path, "--metrics", "--no-webui", "--chat-template", "chatml")
        return [self.program, "--model", self.file, *self.arguments, *ours]

    def without_hook(self) -> None:
        return None
