"""Keeps a control token that a caller spells out from becoming that token.

A template yields one string, in which its own markup and the caller's text look alike. So each
spelling in the caller's text is first broken by a character that no valid text holds.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from wholeturn.model.huggingface import HuggingFaceTokenizer

_BREAK = "\udfff"
_SEAM = "\udffd"  # a break that the tokenizer must not see across either


class Escaper:
    """Breaks the spellings of markup in a caller's text, and encodes the prompt that holds it."""

    def __init__(
        self,
        control: Collection[str] = (),
        words: Collection[str] = (),
        reasoning: tuple[str, str] | None = None,
    ) -> None:
        """`words` are markup that the vocabulary holds as ordinary tokens, such as DeepSeek's ｜DSML｜.

        `reasoning` is the markup that opens and closes reasoning.
        """
        # Broken everywhere, since one spelling may hold another.
        self._broken = {spelling: _BREAK.join(spelling) + _BREAK for spelling in control}
        self._broken |= {word: _SEAM.join(word) + _BREAK for word in words}
        self._spellings = re.compile(f"({_trie(self._broken) or '(?!)'})")
        self._reasoning = reasoning

    def escape(self, value: Any) -> Any:
        """Break the spellings in every string of a JSON value."""
        if isinstance(value, str):
            return self._spellings.sub(lambda found: self._broken[found[0]], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(member) for key, member in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def escape_answer(self, text: str, continued: bool) -> str:
        """Some clients send past reasoning back at the start of the answer, where templates look for it.

        Anywhere else its markers are quoted, and a template would drop all that stands before them.
        An answer that is to be `continued` may also open the reasoning, or close it, alone.
        """
        opener, closer = self._reasoning or ("", "")
        blanks = text[: len(text) - len(text.lstrip())]
        opened = opener and text.startswith(opener, len(blanks))
        if not (closer and (continued or (opened and closer in text))):
            return str(self.escape(text))
        head = blanks + opener if opened else ""
        thought, closed, answer = text[len(head) :].partition(closer)
        return f"{head}{self.escape(thought)}{closed}{self.escape(answer)}"

    def encode(self, prompt: str, tokenizer: HuggingFaceTokenizer) -> list[int]:
        if _BREAK not in prompt:
            return tokenizer.encode(prompt)
        tokens, vocabulary = [], tokenizer.vocabulary
        as_text = vocabulary.encode if vocabulary.adds_leading_space else vocabulary.encoder
        for part in self._spellings.split(prompt):
            if _BREAK not in part:
                tokens += tokenizer.encode(part)
                continue
            for piece in part.replace(_BREAK, "").split(_SEAM):
                tokens += as_text(piece)
        return tokens


def _trie(words: Iterable[str]) -> str:
    """A regex for `words`, longest first, that stays fast with thousands of reserved tokens."""
    rests: defaultdict[str, list[str]] = defaultdict(list)
    for word in words:
        rests[word[:1]].append(word[1:])
    optional = rests.pop("", None) is not None
    choices = [re.escape(first) + _trie(rest) for first, rest in rests.items()]
    if len(choices) == 1 and not optional:
        return choices[0]
    return f"(?:{'|'.join(choices)}){'?' * optional}" if choices else ""
