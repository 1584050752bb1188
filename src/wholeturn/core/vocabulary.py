"""Tokens as bytes. A control token is structure; its spelling in ordinary tokens is only text."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

# Put before a text, it takes the space that SentencePiece adds at the start.
_ANCHOR = "\x02"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A tokenizer's tokens as bytes, and which of them are control tokens."""

    token_bytes: list[bytes]  # a control token's bytes are its spelling
    control: Mapping[str, int]
    special: frozenset[int]  # the control tokens that plain output leaves out
    size: int  # the width of the logits; ids past `token_bytes` are padding
    encoder: Callable[[str], list[int]]  # the tokenizer's own, with control tokens switched off

    def __getstate__(self) -> dict[str, object]:
        return dict(vars(self))  # a copy, since another thread may fill a lazy field meanwhile

    @cached_property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self.control.values())

    @cached_property
    def adds_leading_space(self) -> bool:
        return self.spell(self.encoder("a")) == b" a"

    def encode(self, text: str) -> list[int]:
        """Ordinary tokens that spell exactly `text`."""
        if self.adds_leading_space:
            tokens = self.encoder(_ANCHOR + text)[len(self.encoder(_ANCHOR)) :]
        else:
            tokens = self.encoder(text)
        if self.spell(tokens) == text.encode() and self.control_ids.isdisjoint(tokens):
            return tokens
        if len(text) > 1:  # a normaliser changed something: keep what is sound around it
            return self.encode(text[: len(text) // 2]) + self.encode(text[len(text) // 2 :])
        return [self._byte_tokens[byte] for byte in text.encode() if byte in self._byte_tokens]

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.token_bytes[token] for token in tokens)

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {spelling[0]: token for token, spelling in enumerate(self.token_bytes) if len(spelling) == 1}
