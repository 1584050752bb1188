"""llguidance over a vocabulary of the 256 bytes: a grammar's verdict with no model or tokenizer."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# The defaults fail an enum of 50,000 strings at its second token, and 600 optional keys at the first.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=10_000_000,
    step_max_items=2_000_000,
    max_lexer_states=500_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)


class _Bytes:
    eos_token_id = 256
    bos_token_id = None
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    special_token_ids = (256,)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])


def byte_matcher(grammar: Mapping[str, Any]) -> LLMatcher:
    """A matcher whose token ids are bytes. It is in its error state if the grammar does not compile."""
    return LLMatcher(_tokenizer(), json.dumps({"grammars": [grammar]}), log_level=0, limits=PARSER_LIMITS)


def compile_error(grammar: Mapping[str, Any]) -> str | None:
    """llguidance's complaint about a grammar, on one line."""
    matcher = byte_matcher(grammar)
    if not matcher.is_error():
        return None
    return " ".join(re.split(r"\n\s*\d+ \|", matcher.get_error())[0].split())[:300]


def feed(matcher: LLMatcher, text: str) -> int:
    """Advance over as much of the text as is legal, and return that length in characters."""
    data = text.encode(errors="surrogatepass")
    taken = matcher.try_consume_tokens(list(data))
    return len(text) if taken == len(data) else len(data[:taken].decode(errors="ignore"))


def allows(start: LLMatcher, text: str) -> bool:
    """Whether the text is a whole match. `start` does not move."""
    matcher = start.deep_copy()
    return feed(matcher, text) == len(text) and matcher.is_accepting()
