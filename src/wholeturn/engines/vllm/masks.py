"""The hook's logic, free of vLLM. Nothing here raises into vLLM, neither in its loop nor in a future."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from cachetools import TTLCache

from wholeturn.core.errors import GenerationFault
from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm import wire
from wholeturn.grammar.guide import Compiler, Guide, Mask
from wholeturn.model.tokenizer import load_tokenizer

logger = logging.getLogger("vllm.wholeturn")  # under vLLM's logger, whose handlers are the only ones here

_THREADS_PER_LANE = 4
_SLOW_GRAMMARS_KEPT, _SLOW_GRAMMARS_KEPT_S = 1024, 60.0


class Masker:
    """One request's guide, with the methods that vLLM expects of a grammar.

    At each step vLLM walks over the drafts three times: to validate them, to mask them and to accept them.
    Rolling a guide back is dear, so it stays ahead with its masks kept, and only `_position` moves back.

    vLLM ends a request whose sampled token is refused. So after a fault, we refuse every token.
    """

    def __init__(self, guide: Guide, request: wire.MaskRequest, factory: "MaskerFactory") -> None:
        self._guide = guide
        self._request = request
        self._factory = factory
        self._start = self._position = len(guide.tokens)
        # By position. The first is often the dearest, so it is made here, off vLLM's loop.
        self._masks: dict[int, Mask | None] = {self._start: guide.mask()}
        self._window = 1  # the most masks that one step has needed
        self._broken = False
        self._bitmask: Any = None  # vLLM's tensor, the same at each step
        self._rows: Any = None  # and numpy's view of it, which is slow to make

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        position, end = self._position, self._position + len(tokens)
        if self._guide.tokens[position:end] == tokens and position > self._start and not self._broken:
            self._position = end  # drafts that have been walked over already
            return True
        if all(map(self._advance, tokens)):
            return True
        self._position = position
        return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        position, self._window = self._position, max(self._window, len(tokens) + 1)
        for token in tokens:
            self._mask()  # it is asked for next, when the guide would have to come back for it
            if not self._advance(token):
                break
        taken, self._position = self._position - position, position
        return tokens[:taken]

    def rollback(self, num_tokens: int) -> None:
        self._position = max(self._position - num_tokens, self._start)

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        if bitmask is not self._bitmask:
            self._bitmask, self._rows = bitmask, bitmask.numpy()
        rows = self._rows
        if (mask := self._mask()) is None:
            rows[batch_index] = -1  # an empty row would put NaN into the sampler
        elif rows.shape[1] == len(mask):
            rows[batch_index] = mask
        else:
            shared = min(rows.shape[1], len(mask))
            rows[batch_index, :shared], rows[batch_index, shared:] = mask[:shared], 0

    def is_terminated(self) -> bool:
        return self._position == len(self._guide.tokens) and self._guide.ended

    def reset(self) -> None:
        self._position = self._start

    def _advance(self, token: int) -> bool:
        position, ahead = self._position, self._guide.tokens
        if self._broken or (position == self._start and token in self._request.rules.banned):
            return False
        if position == len(ahead) or ahead[position] != token:
            try:
                self._bring_guide_back()
                if not self._guide.advance(token):
                    return False
            except BaseException:  # a panic in llguidance is not an Exception
                self._break()
                return False
        self._position += 1
        return True

    def _bring_guide_back(self) -> None:
        if excess := len(self._guide.tokens) - self._position:
            self._guide.rollback(excess)
            self._masks = {at: mask for at, mask in self._masks.items() if at <= self._position}

    def _mask(self) -> Mask | None:
        if self._broken:
            return None
        if self._position in self._masks:
            return self._masks[self._position]
        mask = self._new_mask()
        self._masks[self._position] = mask
        if len(self._masks) > self._window:
            del self._masks[next(iter(self._masks))]
        return mask

    def _new_mask(self) -> Mask | None:
        started = time.thread_time()
        try:
            self._bring_guide_back()
            return self._guide.mask()
        except GenerationFault as fault:  # perhaps only after a draft; the guide refuses all that follows it
            logger.warning("No mask: %s", fault)
        except BaseException:
            self._break()
        finally:
            if time.thread_time() - started > self._request.setup.step_timeout_s:
                self._broken = True
                self._factory.mark_slow(self._request)
        return None

    def _break(self) -> None:
        logger.exception("A grammar failed, and its request will end")
        self._broken = True


class Refusal:
    """The grammar of a request that cannot be masked. It refuses the first token, which ends that request.

    An exception would end them all: in vLLM 0.24, one in a grammar's future is fatal.
    """

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return []

    def rollback(self, num_tokens: int) -> None: ...

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        bitmask.numpy()[batch_index] = -1

    def is_terminated(self) -> bool:
        return False

    def reset(self) -> None: ...


class MaskerFactory:
    """Makes maskers on threads. A grammar that is compiled never waits behind one that is not."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._compilers: dict[str, tuple[Compiler, str]] = {}  # by tokenizer mode, with the fingerprint
        self._loading = threading.Lock()
        self._too_slow: TTLCache[int, bool] = TTLCache(_SLOW_GRAMMARS_KEPT, _SLOW_GRAMMARS_KEPT_S)
        self._lock = threading.Lock()
        self._compiling: WeakValueDictionary[str | None, threading.Lock] = WeakValueDictionary()
        self._quick = ThreadPoolExecutor(_THREADS_PER_LANE, "wholeturn-masks")
        self._slow = ThreadPoolExecutor(_THREADS_PER_LANE, "wholeturn-compile")

    def submit(self, message: Any, prompt: Sequence[int]) -> Future[Masker | Refusal]:
        try:
            request = wire.MASK_REQUEST.validate_json(message)
        except ValueError:
            return self._quick.submit(_refuse, "the request cannot be read")
        grammar, loaded = request.rules.grammar, self._compilers.get(request.setup.tokenizer_mode)
        known = loaded and (grammar is None or loaded[0].is_compiled(grammar))
        resumed = prompt[len(prompt) - request.resumed_tokens :]
        return (self._quick if known else self._slow).submit(self._make, request, resumed)

    def mark_slow(self, request: wire.MaskRequest) -> None:
        """Refuse this grammar for a while, since its masks hold up every request."""
        with self._lock:
            self._too_slow[hash(request.rules.grammar)] = True

    def close(self) -> None:
        for lane in (self._quick, self._slow):
            lane.shutdown(wait=False, cancel_futures=True)

    def _make(self, request: wire.MaskRequest, resumed: Sequence[int]) -> Masker | Refusal:
        try:
            compiler, fingerprint = self._compiler(request.setup)
            if fingerprint != request.setup.fingerprint:
                return _refuse("the front end has another tokenizer")
            with self._lock:
                if hash(request.rules.grammar) in self._too_slow:
                    return _refuse(f"one mask took over {request.setup.step_timeout_s:g} s")
                compiling = self._compiling.setdefault(request.rules.grammar, threading.Lock())
            with compiling:  # once, however many requests come together
                guide = compiler.guide(request.rules, resumed)
            return Masker(guide, request, self)
        except BaseException as error:  # a panic in llguidance is not an Exception
            return _refuse(str(error))

    def _compiler(self, setup: wire.Setup) -> tuple[Compiler, str]:
        with self._loading:
            if (mode := setup.tokenizer_mode) not in self._compilers:
                words = load_tokenizer(replace(self._source, tokenizer_mode=mode)).vocabulary
                self._compilers[mode] = Compiler(words, setup.grammar_cache_entries), wire.fingerprint(words)
        return self._compilers[mode]


def _refuse(reason: str) -> Refusal:
    logger.warning("No masks for a request: %s", reason)
    return Refusal()
