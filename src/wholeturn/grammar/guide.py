"""Which tokens may come next. Both engines and `Turn` ask the same class, so they cannot disagree.

llguidance never sees a real end token: it is given one id past the vocabulary instead, and the
family's end tokens are allowed here wherever the grammar could end. (1.7 to 1.9 refuse an end token
in `try_consume_tokens`, and allow it alone once a matcher has failed, which looks like a clean stop.)

A marker such as `<tool_call>`, or an added token such as `<table>`, is markup where the grammar names
it, and text wherever else its spelling is allowed. So llguidance gets a *twin* of each control token:
an ordinary token, past the vocabulary, with the same spelling.
"""

import copy
import threading
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, takewhile

import llguidance
import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from wholeturn.constraints.matching import PARSER_LIMITS
from wholeturn.core.errors import GenerationFault
from wholeturn.core.job import MaskRules
from wholeturn.core.vocabulary import Vocabulary

Mask = NDArray[np.int32]  # one bit a token, lowest first. Those of a guide are shared, and read-only
_CONTROL_PREFIX = b"\xff"  # how llguidance tells a control token from text
_GUIDES_PER_COMPILE = 1000
_REPEATS_IN_STRING = 8  # only a string takes a closing bracket or tag this often
_MASKS_KEPT, _MASK_KEY_BYTES = 256, 48
# For each mask llguidance tokenises all the text that is forced, and `a{300000}` forces a lot.
_FORCED_CHARS = 2048
_FORCED_TEXTS_KEPT = 1024  # the same keys are forced again and again
# Sets of tokens that llguidance can allow at one stroke: its own, and one for text around tags and quotes.
_SLICES = [*llguidance.LLTokenizer.general_slices(), r"""[^<>='"\\\x00-\x1F\x7F]+"""]


@dataclass(slots=True)
class _Compiled:
    """A matcher at its start. Its copies share a lexer that only grows, and that fails them all once full."""

    matcher: llguidance.LLMatcher
    guides_left: int


class _MatcherTokens:
    """A vocabulary in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._encode = lru_cache(_FORCED_TEXTS_KEPT)(vocabulary.encode)
        self.tokens = [
            _CONTROL_PREFIX + spelling if token in vocabulary.control_ids else spelling
            for token, spelling in enumerate(vocabulary.token_bytes)
        ]
        self.tokens += [b""] * (vocabulary.size - len(self.tokens)) + [_CONTROL_PREFIX + b"<end of turn>"]
        self.eos_token_id = vocabulary.size
        # Twins keep their place within a word of the mask, so that whole words can be laid over it.
        self.twinned_words = np.unique(np.fromiter(vocabulary.control_ids, dtype=np.intp) >> 5)
        self.first_twin_word = -(-len(self.tokens) // 32)
        self.tokens += [b""] * (32 * (self.first_twin_word + len(self.twinned_words)) - len(self.tokens))
        self.twins: dict[int, int] = {}
        for token in vocabulary.control_ids:
            word = self.first_twin_word + int(self.twinned_words.searchsorted(token >> 5))
            self.twins[token] = 32 * word + token % 32
            self.tokens[self.twins[token]] = vocabulary.token_bytes[token]
        self._added = _pack(vocabulary.control_ids - vocabulary.special, vocabulary.size)
        self.real = _frozen(_pack(range(len(vocabulary.token_bytes)), vocabulary.size))
        self.quotable = lru_cache(self._quotable)
        self.nothing = _frozen(np.zeros_like(self.real))
        # A whole mask is dear to hash, and the bits of the single characters tell most of them apart.
        first = next((token for token, spelling in enumerate(self.tokens) if len(spelling) == 1), 0) // 8
        self._key_bytes = slice(first, first + _MASK_KEY_BYTES)
        self._masks: dict[object, tuple[bytes, Mask]] = {}

    def _quotable(self, marker_ids: tuple[int, ...], end_ids: tuple[int, ...]) -> Mask:
        """The control tokens that may stand for their spelling."""
        mask = self._added.copy()
        _put(mask, marker_ids, True)
        _put(mask, end_ids, False)
        return _frozen(mask)

    def mask_of(self, bits: bytes, may_end: bool, rules: MaskRules) -> Mask:
        """llguidance's mask in the engine's tokens. The same few come again and again, so they are kept."""
        key = bits[self._key_bytes], may_end, rules.marker_ids, rules.end_ids
        if (kept := self._masks.get(key)) and kept[0] == bits:
            return kept[1]
        words, twinned = np.frombuffer(bits, np.int32), self.twinned_words
        mask = words[: len(self.real)] & self.real
        twins = words[self.first_twin_word :][: len(twinned)]
        if np.count_nonzero(twins):
            mask[twinned] |= twins & self.quotable(rules.marker_ids, rules.end_ids)[twinned]
        _put(mask, rules.end_ids, may_end)
        mask = _frozen(mask) if np.count_nonzero(mask) else self.nothing
        if len(self._masks) >= _MASKS_KEPT:
            self._masks.clear()
        self._masks[key] = bits, mask
        return mask

    def __call__(self, text: str) -> list[int]:
        return self._encode(text[:_FORCED_CHARS])


class Compiler:
    """Makes guides, and keeps the grammars that it compiled last. Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, cache_entries: int = 1, makes_masks: bool = True) -> None:
        """One that mostly checks tokens does without the tables that make masks quick, and starts sooner."""
        self.vocabulary = vocabulary
        self._tokens = _MatcherTokens(vocabulary)
        slices = _SLICES if makes_masks else []
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self._tokens), slices=slices)
        self._compiled: LRUCache[str, _Compiled] = LRUCache(max(cache_entries, 1))
        self._lock = threading.Lock()

    def guide(self, rules: MaskRules, generated: Sequence[int] = ()) -> "Guide":
        compiled = self._compile(rules.grammar) if rules.grammar else None
        guide = Guide(self.vocabulary, self._tokens, rules, compiled, len(generated))
        guide.tokens += generated[: rules.grammar_start]
        for position, token in enumerate(generated[rules.grammar_start :], rules.grammar_start):
            if not guide.advance(token):
                raise GenerationFault(f"cannot resume: the grammar refuses token {token} at {position}")
        return guide

    def is_compiled(self, grammar: str) -> bool:
        with self._lock:
            return grammar in self._compiled and self._compiled[grammar].guides_left > 0

    def forget(self, grammar: str) -> None:
        with self._lock:
            self._compiled.pop(grammar, None)

    def _compile(self, grammar: str) -> _Compiled:
        with self._lock:
            if (compiled := self._compiled.get(grammar)) and compiled.guides_left > 0:
                compiled.guides_left -= 1
                return compiled
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        _check(matcher)
        with self._lock:
            compiled = self._compiled[grammar] = _Compiled(matcher, _GUIDES_PER_COMPILE - 1)
        return compiled


class Guide:
    """One turn's position in its grammar."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        matcher_tokens: _MatcherTokens,
        rules: MaskRules,
        compiled: _Compiled | None,
        ban_position: int,
    ) -> None:
        self.tokens: list[int] = []
        self._vocabulary = vocabulary
        self._matcher_tokens = matcher_tokens
        self._quotable = matcher_tokens.quotable(rules.marker_ids, rules.end_ids)
        self._rules = rules
        self._ends = frozenset(rules.end_ids)
        self._compiled = compiled
        self._matcher = compiled.matcher.deep_copy() if compiled else None
        self._legal: Mask | None = None  # at this position, once it has been asked for
        self._last_mask_position = 0
        self._ban_position = ban_position
        self._call_endings = tuple(text.encode() for text in rules.call_endings)
        self._last_bytes = tuple(text[-1:] for text in self._call_endings)
        self._allowed = None if rules.allowed_ids is None else _pack(rules.allowed_ids, vocabulary.size)
        self._has_soft_rules = replace(rules, grammar=None, banned=()).needs_masks
        self._not_excluded = ~_pack(rules.excluded, vocabulary.size) if rules.excluded else None

    @property
    def ended(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._rules.end_ids

    @property
    def may_end(self) -> bool:
        if self._matcher is None:
            return True
        return (self._matcher.is_accepting() or self._follows_a_call()) and not self._matcher.is_error()

    @property
    def must_end(self) -> bool:
        return self._matcher is not None and self._matcher.is_stopped() and self.may_end

    def advance(self, token: int) -> bool:
        """Take a token if the grammar allows it. Soft rules and bans only shape masks."""
        if self.ended or not 0 <= token < len(self._vocabulary.token_bytes):
            return False
        if token in self._rules.end_ids:
            legal = self.may_end
        elif self._matcher is None:
            legal = True
        elif self._legal is not None and token not in self._matcher_tokens.twins and _has(self._legal, token):
            legal = self._matcher.consume_token(token)  # half the cost of trying it first
        else:
            legal = not self._matcher.is_stopped() and self._consume(self._matcher, token)
        if legal:
            self.tokens.append(token)
            self._legal = None
        return legal

    def are_text(self, tokens: Sequence[int]) -> bool:
        """Whether there are tokens, and each is an ordinary one of the vocabulary."""
        in_range = bool(tokens) and min(tokens) >= 0 and max(tokens) < len(self._vocabulary.token_bytes)
        return in_range and self._vocabulary.control_ids.isdisjoint(tokens) and self._ends.isdisjoint(tokens)

    def advance_all(self, tokens: Sequence[int]) -> int:
        """Take tokens until one is refused, and say how many. Ordinary ones cost a single call."""
        matcher = self._matcher
        if matcher is None or self.ended or matcher.is_stopped() or not self.are_text(tokens):
            return sum(takewhile(bool, map(self.advance, tokens)))
        taken = matcher.try_consume_tokens([*tokens])
        self.tokens += tokens[:taken]
        self._legal = None
        return taken

    def _consume(self, matcher: llguidance.LLMatcher, token: int) -> bool:
        if matcher.try_consume_tokens([token]):
            return True
        twins = self._matcher_tokens.twins
        return _has(self._quotable, token) and matcher.try_consume_tokens([twins[token]]) == 1

    def rollback(self, count: int) -> None:
        if count <= 0:
            return
        consumed = count - self.ended
        del self.tokens[-count:]
        self._legal = None
        if self._matcher is not None and consumed:
            self._matcher.rollback(consumed)
            if self._last_mask_position > len(self.tokens):
                self._displace_last_mask()

    def fork(self) -> "Guide":
        fork = copy.copy(self)
        fork.tokens = list(self.tokens)
        fork._matcher = self._matcher.deep_copy() if self._matcher else None
        return fork

    def legal(self) -> Mask:
        """The tokens that the grammar allows, before bans and soft rules."""
        if self._legal is None:
            self._legal = self._compute_legal()
        return self._legal

    def _compute_legal(self) -> Mask:
        if self._compiled is None or self._matcher is None or self.ended:
            return self._matcher_tokens.real
        if self._matcher.is_stopped():
            bits = bytes(len(self._matcher_tokens.tokens) // 8)
        else:
            bits = self._matcher.compute_bitmask()
            self._last_mask_position = len(self.tokens)
        if self._matcher.is_error():
            self._compiled.guides_left = 0  # others may have filled its lexer, so a resume gets a new one
            _check(self._matcher)
        return self._matcher_tokens.mask_of(bits, self.may_end, self._rules)

    def mask(self) -> Mask:
        mask = self.legal()
        empty = mask is self._matcher_tokens.nothing
        if self._rules.banned and len(self.tokens) == self._ban_position:
            mask = mask.copy()
            _put(mask, self._rules.banned, False)
            empty = not mask.any()
        if empty:
            raise GenerationFault("the grammar allows no token here")
        if not self._has_soft_rules:
            return mask
        for wanted in (self._allowed, self._not_excluded):
            if wanted is not None and (narrowed := mask & wanted).any():
                mask = narrowed
        early_ends = self._rules.end_ids if len(self.tokens) < self._rules.min_tokens else ()
        for unwanted in (self._bad_word_endings(), early_ends):
            if unwanted:
                narrowed = mask.copy()
                _put(narrowed, unwanted, False)
                mask = narrowed if narrowed.any() else mask
        return mask

    def allows(self, token: int) -> bool:
        """Whether `mask` would allow `token`. It makes no mask unless a soft rule or a ban forbids it."""
        rules = self._rules
        if not 0 <= token < len(self._vocabulary.token_bytes):
            return False
        unwanted = (
            (len(self.tokens) == self._ban_position and token in rules.banned)
            or (len(self.tokens) < rules.min_tokens and token in rules.end_ids)
            or any(
                wanted is not None and not _has(wanted, token)
                for wanted in (self._allowed, self._not_excluded)
            )
            or token in self._bad_word_endings()
        )
        if unwanted or self.ended:
            return _has(self.mask(), token)
        if token in rules.end_ids or self._matcher is None:
            return self.may_end
        if not self._matcher.is_stopped() and self._matcher.compute_ff_bytes():
            # Of the ways to spell forced text, a mask allows only the usual one.
            return _has(self.mask(), token)
        return not self._matcher.is_stopped() and self._consume(self._matcher.deep_copy(), token)

    def forced(self) -> list[int]:
        """Tokens that must come next. They are not taken."""
        if self._matcher is None or self.ended:
            return []
        if self._rules.banned and len(self.tokens) == self._ban_position:
            return []
        if self.must_end:
            return [self._rules.end_ids[0]]
        # The mask goes first because it finds the forced text without holding the GIL.
        if np.count_nonzero(self.legal()) > 1:
            return []
        tokens = self._matcher.compute_ff_tokens()
        lengths = accumulate(len(self._vocabulary.token_bytes[token]) for token in tokens)
        return tokens[: max(bisect(list(lengths), _FORCED_CHARS // 2), 1)]  # well short of the text's cut

    def is_choice(self, token: int) -> bool:
        """Whether taking `token` says anything that the grammar had not already dictated."""
        if self._matcher is not None and not self._matcher.is_stopped():
            dictated = self._matcher.compute_ff_bytes()
            if dictated and dictated.startswith(self._vocabulary.token_bytes[token]):
                return False
        return len(allowed_tokens(self.legal())) > 1

    def _follows_a_call(self) -> bool:
        """Whether the turn ends with a call's closing markup, which the grammar took for part of a string."""
        words, endings = self._vocabulary, self._call_endings
        if not (endings and self.tokens and words.token_bytes[self.tokens[-1]].endswith(self._last_bytes)):
            return False
        if not (self._matcher and words.spell(self.tokens[-max(map(len, endings)) :]).endswith(endings)):
            return False
        again = [self._matcher_tokens.twins.get(self.tokens[-1], self.tokens[-1])] * _REPEATS_IN_STRING
        return self._matcher.deep_copy().try_consume_tokens(again) == len(again)

    def _displace_last_mask(self) -> None:
        """llguidance (1.7 to 1.9) keeps its last mask across a rollback, and gives it again at a like place
        on another branch, such as a string in another tool's arguments. Only a new mask displaces it, and
        only one where no text is forced.
        """
        assert self._compiled and self._matcher
        position, start = len(self.tokens), self._rules.grammar_start
        while position > start and self._matcher.compute_ff_bytes():
            self._matcher.rollback(1)
            position -= 1
        if position > start:
            self._matcher.compute_bitmask()
        else:
            self._matcher = self._compiled.matcher.deep_copy()
        for token in self.tokens[position:]:
            self._consume(self._matcher, token)
        self._last_mask_position = position

    def _bad_word_endings(self) -> list[int]:
        return [
            word[-1]
            for word in self._rules.bad_words
            if len(word) == 1 or tuple(self.tokens[1 - len(word) :]) == word[:-1]
        ]


def allowed_tokens(mask: Mask) -> NDArray[np.intp]:
    # NumPy searches booleans four times as quickly as bytes.
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool))


def _pack(tokens: Iterable[int], size: int) -> Mask:
    flags = np.zeros(-(-size // 32) * 32, dtype=np.uint8)
    flags[np.fromiter(tokens, dtype=np.intp)] = 1
    return np.packbits(flags, bitorder="little").view(np.int32)


def _frozen(mask: Mask) -> Mask:
    mask.flags.writeable = False
    return mask


def _has(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def _put(mask: Mask, tokens: Iterable[int], allowed: bool) -> None:
    octets = mask.view(np.uint8)
    for token in tokens:
        bit = 1 << (token & 7)
        octets[token >> 3] = octets[token >> 3] | bit if allowed else octets[token >> 3] & (0xFF ^ bit)


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().strip().partition("\n")[0]
        raise GenerationFault(f"the grammar failed: {reason[:300]}")
