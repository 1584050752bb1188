"""A model that says what a test tells it to, under the real masks."""

import asyncio
import re
from dataclasses import dataclass, replace

from tests.support.models import compiler_for, smollm2
from wholeturn.core.errors import EngineUnavailable
from wholeturn.core.job import Step, TokenScore
from wholeturn.core.limits import Limits
from wholeturn.engines import EngineInfo, EngineStatus
from wholeturn.grammar.guide import allowed_tokens
from wholeturn.service import Service
from wholeturn.service.tasks import TaskHandler

IMAGE_TOKENS = 40


@dataclass(frozen=True)
class Script:
    text: str = "Hello"  # a control token is written as its spelling
    loop: str = ""  # said for ever after the text; by default the model ends its turn
    then: "Script | None" = None  # for the next job, which otherwise goes on with this script
    fault: str | None = None  # "illegal" (token 0, against the mask), "stall" or "die"
    at: int = 0  # the position of the fault, in tokens


def tokens_of(model, text):
    control = model.vocabulary.control
    parts = re.split(f"({'|'.join(map(re.escape, sorted(control, key=len, reverse=True)))})", text)
    return [
        t
        for part in parts
        if part
        for t in ([control[part]] if part in control else model.vocabulary.encode(part))
    ]


def play(script, model, job):
    """Yield the tokens of `script` that the masks allow, skipping what they do not."""
    words = model.vocabulary
    guide = compiler_for(model).guide(job.rules, job.generated)
    said = words.spell(job.generated).decode(errors="ignore")
    while not script.text.startswith(said):
        said = said[1:]
    wanted = tokens_of(model, script.text[len(said) :])
    for _ in range(job.max_new_tokens):
        if script.fault and len(guide.tokens) >= script.at:
            yield script.fault
            return
        wanted = wanted or tokens_of(model, script.loop * 4)
        mask = guide.mask()
        token = None
        while wanted and token is None:
            token = _begin(wanted, mask, words)
        if token is None:
            token = next((end for end in model.end_ids if _allows(mask, end)), None)
        token = int(allowed_tokens(mask)[0]) if token is None else token
        assert guide.advance(token)
        yield token
        if guide.ended:
            return


def _allows(mask, token):
    return bool(mask[token >> 5] >> (token & 31) & 1)


def _begin(wanted, mask, words):
    """Take from `wanted` its first token, or an allowed one that spells its start in another way."""
    if _allows(mask, wanted[0]):
        return wanted.pop(0)
    run = next((n for n, token in enumerate(wanted[:24]) if token in words.control_ids), min(len(wanted), 24))
    text = words.spell(wanted[:run])
    fits = [
        t
        for t in allowed_tokens(mask).tolist()
        if t not in words.control_ids and text.startswith(words.token_bytes[t])
    ]
    if not fits:
        wanted.pop(0)
        return None
    token = max(fits, key=lambda t: len(words.token_bytes[t]))
    left = len(words.token_bytes[token])
    while left > 0:
        piece = words.token_bytes[wanted.pop(0)]
        left -= len(piece)
    if left:
        wanted[:0] = [words._byte_tokens[byte] for byte in piece[left:]]
    return token


class ScriptedEngine:
    """`script` is a `Script`, or a function from the prompt's text to one."""

    def __init__(self, model, script, capacity=8, max_model_len=8192, step_s=0.0):
        self.model, self.script, self.step_s = model, script, step_s
        self.info = EngineInfo(max_model_len, capacity, fields=frozenset({"prompt_logprobs"}))
        self.jobs, self.open, self.restarts, self.healthy = [], 0, 0, True
        self.expanded = []

    async def start(self):
        return self.info

    async def stop(self):
        self.healthy = False

    def restart(self):
        self.restarts += 1

    def status(self):
        return EngineStatus(self.healthy, self.restarts)

    async def is_working(self, timeout_s):
        return False

    async def metrics(self):
        return ""

    async def expand(self, image):
        self.expanded.append(image)
        return (self.model.image_placeholder,) * IMAGE_TOKENS

    async def generate(self, job):
        if job.prompt_logprobs is not None:
            best = ((0, -0.1),)[: job.prompt_logprobs]
            yield Step(
                (0,),
                prompt_scores=tuple(TokenScore(-1.0 * n, best, rank=2) for n in range(1, len(job.prompt))),
            )
            return
        script = self.script
        if callable(script):
            script = script(self.model.vocabulary.spell(job.prompt).decode(errors="ignore"))
        for _ in range(int(job.id.rpartition("-")[2])):
            script = script.then or script
        self.jobs.append(job)
        self.open += 1
        try:
            for token in play(script, self.model, job):
                await asyncio.sleep(3600 if token == "stall" else self.step_s)
                if token == "die":
                    self.restarts += 1
                    raise EngineUnavailable("The engine died")
                token = 0 if token == "illegal" else token
                score = TokenScore(-0.5, ((token, -0.5),)[: job.sampling.logprobs])
                yield Step((token,), None if job.sampling.logprobs is None else (score,))
        finally:
            self.open -= 1


class InlineWorkers:
    def __init__(self, model, limits):
        self._handler = TaskHandler(model, limits)

    async def start(self):
        pass

    async def stop(self):
        pass

    async def do(self, task, tenant=""):
        return task.run(self._handler)


def scripted_service(script=Script(), model=None, on_limit="report", isolated=False, engine=None, **limits):
    """A service that has not started. `isolated` gives it real worker processes."""
    model, limits = model or smollm2(), replace(Limits(), **limits)
    workers = None if isolated else InlineWorkers(model, limits)
    return Service(
        model, engine or ScriptedEngine(model, script), ["scripted"], limits, on_limit, workers=workers
    )
