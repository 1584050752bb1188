"""A toy model for the real scheduler. It reads its cache, so a slip in bookkeeping changes its output."""

import json
import zlib
from collections import defaultdict
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace

import numpy as np

from wholeturn.core.job import Job, MaskRules
from wholeturn.core.limits import Limits
from wholeturn.core.request import Sampling
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.engines.local import LocalOptions
from wholeturn.engines.local.scheduler import Scheduler, Threads
from wholeturn.grammar.guide import Compiler

WORDS = [b' "', b'":', b'",', b'"}', b'{"', b"name", b"age", b"the", b" the"]
SPELLINGS = [bytes([byte]) for byte in range(128)] + WORDS + [b"<end>"]
END = len(SPELLINGS) - 1


def encode(text):
    rest, tokens = text.encode(), []
    while rest:
        spelling = max((word for word in WORDS if rest.startswith(word)), key=len, default=rest[:1])
        tokens.append(SPELLINGS.index(spelling))
        rest = rest[len(spelling) :]
    return tokens


VOCABULARY = Vocabulary(SPELLINGS, {"<end>": END}, frozenset([END]), len(SPELLINGS) + 6, encode)
COMPILER = Compiler(VOCABULARY, 16)
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"enum": [7, 34, 35]}},
    "required": ["name", "age"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
}
PERSON_GRAMMAR = json.dumps({"grammars": [{"json_schema": PERSON}]})


def lark(text):
    return json.dumps({"grammars": [{"lark_grammar": text}]})


def logits_after(context):
    """Depends on every token, often repeats the text as real models do, and likes padding best of all."""
    noise = np.random.default_rng(zlib.crc32(bytes(context))).normal(size=VOCABULARY.size)
    if context[-1] in context[:-1]:
        noise[context[context.index(context[-1]) + 1]] += 4
    noise[len(SPELLINGS) :] = 50
    return noise.astype(np.float32)


class ToyNetwork:
    block_tokens = 4

    def __init__(self, block_count=256, paged=True):
        self.block_count, self.paged = block_count, paged
        self.batches = []
        self.tamper = lambda context, logits: logits
        self._cache = np.full((block_count, self.block_tokens), -1)
        self.own_caches = defaultdict(list)

    @property
    def tokens_fed(self):
        return sum(len(span.tokens) for batch in self.batches for span in batch)

    def forward(self, spans):
        self.batches.append(spans)
        contexts = [self._write(span) for span in spans]
        return [
            [self._read(context[: span.start + readout.offset + 1], readout.ids) for readout in span.readouts]
            for span, context in zip(spans, contexts, strict=True)
        ]

    def release(self, owner):
        self.own_caches.pop(owner, None)

    def _write(self, span):
        if not self.paged:
            assert len(self.own_caches[span.owner]) == span.start
            self.own_caches[span.owner] += span.tokens
            return self.own_caches[span.owner]
        for position, token in enumerate(span.tokens, span.start):
            self._cache[span.blocks[position // self.block_tokens], position % self.block_tokens] = token
        return self._cache[span.blocks].ravel()[: span.start + len(span.tokens)].tolist()

    def _read(self, context, ids):
        logits = self.tamper(context, logits_after(context))
        return logits if ids is None else logits[ids]


class AtOnce(Executor):
    """Runs work in the caller, except for the calls whose numbers are in `held`."""

    def __init__(self):
        self.held, self.calls, self.parked = set(), 0, []

    def submit(self, work, *arguments):
        future = Future()

        def finish():
            try:
                future.set_result(work(*arguments))
            except Exception as error:
                future.set_exception(error)

        self.parked.append(finish) if self.calls in self.held else finish()
        self.calls += 1
        return future


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    done: bool = False
    error: Exception | None = None

    @property
    def text(self):
        return VOCABULARY.spell(token for token in self.tokens if token != END).decode()


class Bench:
    def __init__(self, network=None, encoder_cache=None, **options):
        self.network, self.executor, self.now_s = network or ToyNetwork(), AtOnce(), 0.0
        threads = Threads(self.executor, lambda: self.now_s, patience_s=0)
        length = self.network.block_count * self.network.block_tokens
        self.scheduler = Scheduler(
            self.network, COMPILER, threads, LocalOptions(**options), Limits(), length, encoder_cache
        )
        self.outcomes = []

    def add(self, job):
        self.scheduler.add(len(self.outcomes), job)
        self.outcomes.append(Outcome())
        return self.outcomes[-1]

    def step(self, count=1):
        for update in (update for _ in range(count) for update in self.scheduler.step()):
            outcome = self.outcomes[update.key]
            assert not outcome.done, "an update came after the last"
            outcome.tokens += update.step.tokens if update.step else ()
            outcome.scores += (update.step and update.step.scores) or ()
            outcome.done, outcome.error = update.done, update.error

    def run(self, *jobs):
        outcomes = [self.add(job) for job in jobs]
        for _ in range(5000):
            self.step()
            if not self.scheduler.jobs:
                assert self.scheduler.kv_usage == 0 and not self.network.own_caches
                return outcomes
        raise AssertionError("the jobs never ended")


def job(prompt="the cat sat on the mat", length=30, grammar=None, *, rules=None, fields=None, **sampling):
    rules = replace(MaskRules((END,), grammar), **rules or {})
    sampling = Sampling(**{"temperature": 0.0, "seed": 1} | sampling)
    return Job("job", tuple(encode(prompt)), (), length, rules, sampling, engine_fields=fields or {})
