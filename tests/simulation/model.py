"""A tiny vocabulary in each family's format, and a hostile model behind the real scheduler."""

import zlib
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np

from wholeturn.core.request import Sampling
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.formats.catalog import families
from wholeturn.formats.layout import Layout
from wholeturn.model.loading import Model
from wholeturn.model.prompts import Rendering

# Token 0 is a byte that no grammar allows. The words straddle delimiters and split characters.
WORDS = [b'{"', b'": ', b'": "', b'", "', b', "', b'"}', b'"]', b"name", b"true", b"a\xc3", b"\xa9<", b".</"]
WORDS += [
    b'{"name": "',
    b'", "arguments": ',
    b'", "parameters": ',
    b"<parameter=",
    b"parameter>",
    b"function",
]
TEXT = [b"\xff", *(bytes([byte]) for byte in [10, *range(32, 127), 0xC3, 0xA9]), *WORDS]
_IDS = {spelling: token for token, spelling in enumerate(TEXT)}
_LONGEST_FIRST = sorted(WORDS, key=len, reverse=True)
_NOISE = np.random.default_rng(0).normal(size=(4096, 160)).astype(np.float32)

# The first character of a prompt says how the model behaves in that turn.
HONEST, LOOPS, RAMBLES, NAN_ONCE, NAN_ALWAYS = "hlrnN"


@cache
def _encode(text):
    rest, tokens = text.encode(), []
    while rest:
        spelling = next((word for word in _LONGEST_FIRST if rest.startswith(word)), rest[:1])
        tokens += [_IDS[spelling]] if spelling in _IDS else []
        rest = rest[len(spelling) :]
    return tokens


def encode(text):
    return list(_encode(text))


@dataclass
class _Prompts:
    layout: Layout

    def render(self, chat):
        thinking = chat.template_kwargs.get("enable_thinking")
        tail = {True: self.layout.reasoning_open, False: self.layout.reasoning_close}.get(thinking)
        told = "told" * (len(chat.messages) // 2)  # why a value did not fit
        text = chat.messages[0].content + told + (tail.spell() if tail else "")
        return Rendering(self.layout.markers.encode(text, encode))


@cache
def tiny_model(family):
    format = families()[family]
    markers = [marker for marker in format.markers if "parameter" not in marker]
    control = {spelling: len(TEXT) + n for n, spelling in enumerate([*markers, "<end>", "<end of calls>"])}
    ends = (control["<end>"], control["<end of calls>"])
    spellings = TEXT + [spelling.encode() for spelling in control]
    vocabulary = Vocabulary(spellings, control, frozenset(ends), len(spellings) + 5, encode)
    layout = Layout(format, control)
    tokenizer = SimpleNamespace(vocabulary=vocabulary, encode=encode)
    return Model(tokenizer, _Prompts(layout), layout, ends, Sampling(1.0, 1.0, 0, 0.0, 1.0))


class HostileRunner:
    """Its logits are a hash of what its KV cache holds, so a slip in bookkeeping changes the answer."""

    block_tokens = 8
    paged = True

    def __init__(self, model, block_count, fired, spent_nans):
        self.block_count = block_count
        self._cache = np.zeros((block_count, self.block_tokens), dtype=np.uint8)
        self._fired = fired
        self._spent_nans = spent_nans  # of all engines, or a turn that moves would meet its one NaN again
        words = model.vocabulary
        self._noise = _NOISE[:, : words.size]
        closers = [token for token, text in enumerate(words.token_bytes) if any(c in text for c in b'"}]),')]
        honest = np.zeros(words.size, dtype=np.float32)
        honest[closers], honest[list(words.control_ids)], honest[len(words.token_bytes) :] = 2.5, 4, 50
        loops, rambles = honest.copy(), -honest
        loops[_IDS[b"a"]], loops[_IDS[b"1"]] = 40, 20
        self._tastes = {_IDS[LOOPS.encode()]: loops, _IDS[RAMBLES.encode()]: rambles}
        self._honest = honest

    def forward(self, spans):
        cells, size = self._cache.reshape(-1), self.block_tokens
        for span in spans:
            for position, token in enumerate(span.tokens, span.start):
                cells[span.blocks[position // size] * size + position % size] = token
        return [self._read(span) for span in spans]

    def release(self, owner):
        pass

    def _read(self, span):
        context, rows = self._cache[span.blocks].tobytes(), []
        for readout in span.readouts:
            seen = context[: span.start + readout.offset + 1]
            digest, habit = zlib.crc32(seen), TEXT[seen[0]].decode()
            logits = self._noise[digest % len(self._noise)] + self._tastes.get(seen[0], self._honest)
            once = habit == NAN_ONCE and digest % 3 == 0 and seen[:7] not in self._spent_nans
            if once or habit == NAN_ALWAYS:
                self._spent_nans.add(seen[:7])
                self._fired["NaN rows"] += 1
                logits = logits * np.nan
            rows.append(logits if readout.ids is None else logits[readout.ids])
        return rows
