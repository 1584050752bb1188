"""The real server, with a model that plays a list of turns, and a folder for an agent to work in."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support.scripted import Script, ScriptedEngine
from wholeturn.core.policy import Policy
from wholeturn.core.request import ToolCall
from wholeturn.formats.layout import Layout
from wholeturn.service import Service

HERE = Path(__file__).parent
MODULES = HERE / "node_modules"
MCP_COMMAND = [sys.executable, str(HERE / "mcp_server.py")]
CONTEXT_TOKENS = 32768
ZEROS = "".join("0, " * 29 + "0\n" for _ in range(30))
SUMMARY = "The story so far: the tide table is wanted."


@dataclass(frozen=True)
class Turn:
    text: str = ""
    call: tuple | None = None  # a name and its arguments
    pause_s: float = 0  # of silence, in the middle of the turn


def call(name, /, pause_s=0, **arguments):
    return Turn(call=(name, arguments), pause_s=pause_s)


def prose(words):
    """Text that never repeats, at about five tokens a word."""
    return " ".join(f"w{n * 7919 % 100_003}" for n in range(words))


def documented(language, holding):
    """The manual's own settings, so that what it shows is what runs."""
    page = (HERE.parents[1] / "docs/agents.md").read_text(encoding="utf-8")
    return next(
        block for block in re.findall(f"```{language}\n(.*?)```", page, re.DOTALL) if holding in block
    )


class Actor(ScriptedEngine):
    """A request without tools is an agent's side errand, such as a summary, and uses up no turn."""

    def __init__(self, model):
        super().__init__(model, Script(), max_model_len=CONTEXT_TOKENS)
        self.turns, self.prompts, self._scripts = [], [], {}

    async def generate(self, job):
        prompt, nonce = self.model.vocabulary.spell(job.prompt).decode(), job.id.rpartition("-")[0]
        if nonce not in self._scripts:
            acts = "You can use these tools" in prompt and "CONTEXT CHECKPOINT" not in prompt[-2000:]
            self.prompts += [prompt] * acts
            self._scripts[nonce] = (
                (self.turns.pop(0) if self.turns else Turn("Done.")) if acts else Turn(SUMMARY)
            )
        turn = self._scripts[nonce]
        calls = [ToolCall("", turn.call[0], json.dumps(turn.call[1]))] if turn.call else []
        spelled = Layout(self.model.layout.format, {}).spell_calls(calls) if calls else ""
        thought = "Let me see.</think>" if prompt.rstrip().endswith("<think>") else ""
        self.script, written = Script(thought + turn.text + spelled), 0
        async with aclosing(super().generate(job)) as steps:
            async for step in steps:
                written += 1
                await asyncio.sleep(turn.pause_s * (written == 20))
                yield step


@dataclass
class Stage:
    url: str
    service: Service
    actor: Actor
    home: Path
    work: Path

    def local(self, settings):
        return settings.replace("http://127.0.0.1:8000", self.url).replace("131072", str(CONTEXT_TOKENS))

    def limit_answers(self, tokens):
        """As `max_new_tokens` in a generation config does."""
        self.service.model = replace(self.service.model, max_new_tokens=tokens)

    def stream_arguments(self):
        """As `--stream-arguments` does."""
        self.service._policy = Policy(stream_arguments=True)

    def run(self, command, turns, **variables):
        self.actor.turns, self.actor.prompts = list(turns), []
        offline = {"DO_NOT_TRACK": "1", "npm_config_offline": "true"}
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), "PWD": str(self.work), **offline}
        done = subprocess.run(
            command,
            cwd=self.work,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=90,
        )
        print(done.stdout[-3000:])
        return done
