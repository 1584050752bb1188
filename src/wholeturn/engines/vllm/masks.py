"""The hook's logic, free of vLLM. Whatever vLLM's loop calls here does not raise."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from cachetools import TTLCache

from wholeturn.core.errors import GenerationFault, SetupError
from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm import wire
from wholeturn.grammar.guide import Compiler, Guide, Mask
from wholeturn.model.tokenizer import load_tokenizer

logger = logging.getLogger("vllm.wholeturn")  # under vLLM's logger, whose handlers are the only ones here

_THREADS_A_LANE = 4
_SLOW_GRAMMARS_KEPT, _SLOW_GRAMMARS_KEPT_S = 1024, 60.0


class Masker:
    """One request's guide, with the methods that vLLM expects of a grammar.

    vLLM ends a request whose sampled token is refused. So after a fault, we refuse every token.
    """

    def __init__(self, guide: Guide, order: wire.Order, workshop: "MaskWorkshop") -> None:
        self._guide = guide
        self._order = order
        self._workshop = workshop
        self._start = len(guide.tokens)
        self._first_mask = guide.mask()  # often the dearest, so it is made here, off vLLM's loop
        self._broken = False

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        taken = self._advance(tokens)
        if taken < len(tokens):
            self.rollback(taken)
        return taken == len(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        taken = self._advance(tokens)
        self.rollback(taken)
        return tokens[:taken]

    def rollback(self, num_tokens: int) -> None:
        try:
            self._guide.rollback(min(num_tokens, self._position))
        except BaseException:  # a panic in llguidance is not an Exception
            self._break()

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        row = bitmask.numpy()[batch_index]
        if (mask := self._mask()) is None:
            row[:] = -1  # an empty row would put NaN into the sampler
        else:
            shared = min(len(row), len(mask))
            row[:shared], row[shared:] = mask[:shared], 0

    def is_terminated(self) -> bool:
        return self._guide.ended

    def reset(self) -> None:
        self.rollback(self._position)

    @property
    def _position(self) -> int:
        return len(self._guide.tokens) - self._start

    def _advance(self, tokens: Sequence[int]) -> int:
        taken = 0
        try:
            for token in () if self._broken else tokens:
                if (not self._position and token in self._order.rules.banned) or not self._guide.advance(
                    token
                ):
                    break
                taken += 1
        except BaseException:
            self._break()
        return taken

    def _mask(self) -> Mask | None:
        if self._broken:
            return None
        if not self._position:
            return self._first_mask
        started = time.thread_time()
        try:
            return self._guide.mask()
        except GenerationFault as fault:  # perhaps only after a draft; the guide refuses all that follows it
            logger.warning("No mask: %s", fault)
        except BaseException:
            self._break()
        finally:
            if time.thread_time() - started > self._order.setup.step_timeout_s:
                self._broken = True
                self._workshop.blame(self._order)
        return None

    def _break(self) -> None:
        logger.exception("A grammar failed, and its request will end")
        self._broken = True


class MaskWorkshop:
    """Makes maskers on threads. A grammar that is compiled never waits behind one that is not."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._release = version("wholeturn")
        self._compilers: dict[str, tuple[Compiler, str]] = {}  # by tokenizer mode, with the fingerprint
        self._loading = threading.Lock()
        self._too_slow: TTLCache[int, bool] = TTLCache(_SLOW_GRAMMARS_KEPT, _SLOW_GRAMMARS_KEPT_S)
        self._blaming = threading.Lock()
        self._quick = ThreadPoolExecutor(_THREADS_A_LANE, "wholeturn-masks")
        self._slow = ThreadPoolExecutor(_THREADS_A_LANE, "wholeturn-compile")

    def submit(self, message: Any, prompt: Sequence[int]) -> Future[Masker]:
        try:
            order = wire.ORDER.validate_json(message)
        except ValueError:
            refused = Future[Masker]()
            refused.set_exception(self._mismatch(f"wholeturn {self._release} cannot read the request"))
            return refused
        grammar, loaded = order.rules.grammar, self._compilers.get(order.setup.tokenizer_mode)
        known = loaded and (grammar is None or loaded[0].is_compiled(grammar))
        resumed = prompt[len(prompt) - order.resumed_tokens :]
        return (self._quick if known else self._slow).submit(self._make, order, resumed)

    def blame(self, order: wire.Order) -> None:
        """vLLM cannot say why a running request ended, so its resume is refused with the reason."""
        with self._blaming:
            self._too_slow[hash(order.rules.grammar)] = True

    def close(self) -> None:
        for lane in (self._quick, self._slow):
            lane.shutdown(wait=False, cancel_futures=True)

    def _make(self, order: wire.Order, resumed: Sequence[int]) -> Masker:
        compiler = self._compiler(order.setup)
        with self._blaming:
            if hash(order.rules.grammar) in self._too_slow:
                raise RuntimeError(f"{wire.TOO_SLOW} One mask took over {order.setup.step_timeout_s:g} s")
        try:
            return Masker(compiler.guide(order.rules, resumed), order, self)
        except BaseException as error:  # vLLM would let a panic through to its loop
            raise RuntimeError(f"{wire.FAULT} {error}") from error

    def _compiler(self, setup: wire.Setup) -> Compiler:
        if setup.release != self._release:
            raise self._mismatch(f"it has wholeturn {self._release}, and the front end has {setup.release}")
        with self._loading:
            if setup.tokenizer_mode not in self._compilers:
                try:
                    words = load_tokenizer(
                        replace(self._source, tokenizer_mode=setup.tokenizer_mode)
                    ).vocabulary
                except SetupError as error:
                    raise self._mismatch(
                        f"it cannot load the front end's kind of tokenizer: {error}"
                    ) from error
                compiler = Compiler(words, setup.grammar_cache_entries)
                self._compilers[setup.tokenizer_mode] = compiler, wire.fingerprint(words)
        compiler, fingerprint = self._compilers[setup.tokenizer_mode]
        if fingerprint != setup.fingerprint:
            raise self._mismatch(
                f"its tokenizer, from {self._source.tokenizer or self._source.model}, is not the "
                "front end's. Give both the same model, --revision and --tokenizer"
            )
        return compiler

    @staticmethod
    def _mismatch(reason: str) -> RuntimeError:
        return RuntimeError(f"{wire.MISMATCH} {reason}")
