"""The real server and worker processes, in front of a model that costs nothing.

The model says the text that follows "say:" in its prompt, and after "illegal:" it first writes a
token that no grammar allows. It computes no masks, so `Turn` alone stands between it and the caller.
"""

import asyncio
import json
import logging
import socket
import sys
from collections.abc import AsyncGenerator

import uvicorn

from tests.support.meaning import rest_of
from tests.support.models import smollm2
from tests.support.scripted import ScriptedEngine
from wholeturn.api import HttpOptions, create_app
from wholeturn.core.job import Job, Step
from wholeturn.schema.complete.partial import read
from wholeturn.service import Service

KEYS = ("one", "two", "three")
_STEP_TOKENS = 4


class ParrotEngine(ScriptedEngine):
    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        words = self.model.vocabulary
        prompt = words.spell(job.prompt).decode()
        said = prompt.rpartition("say:")[2].partition("<|im_end|>")[0]
        so_far = words.spell(job.generated).decode(errors="ignore")
        if said.startswith(so_far):
            tokens = words.encode(said)[len(job.generated) :]
        else:  # a value was closed for it, and it goes on with the next
            tokens = words.encode(rest_of(json.loads(said), read(so_far), {}))
        tokens = [*tokens, *self.model.end_ids][: job.max_new_tokens]
        if "illegal:always" in prompt or ("illegal:once" in prompt and not job.generated):
            tokens[1:] = [0]
            tokens = tokens[bool(job.generated) :]
        for start in range(0, len(tokens), _STEP_TOKENS):
            await asyncio.sleep(0)
            yield Step(tuple(tokens[start : start + _STEP_TOKENS]))


def parrot_service(max_model_len: int = 8192) -> Service:
    return Service(smollm2(), ParrotEngine(smollm2(), None, 256, max_model_len), ["parrot"])


def main() -> None:
    logging.getLogger("wholeturn").setLevel(logging.ERROR)  # the faults are planned
    listener, service = socket.create_server(("127.0.0.1", 0)), parrot_service()
    config = uvicorn.Config(
        create_app(service, HttpOptions(KEYS)), log_level="critical", timeout_keep_alive=3600
    )

    async def serve() -> None:
        async with service:
            print(listener.getsockname()[1], flush=True)
            await uvicorn.Server(config).serve([listener])

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(serve())


if __name__ == "__main__":
    sys.exit(main())
