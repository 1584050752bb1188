"""What a turn may say after its reasoning."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from wholeturn.constraints import JsonChecker
from wholeturn.constraints.checker import Checker


@dataclass(frozen=True, slots=True)
class Answer:
    """The content and the calls that a turn may hold."""

    content: Checker | None = None  # None: free text
    tools: Mapping[str, JsonChecker] = field(default_factory=dict)  # the ones that may be called
    must_call: bool = False
    parallel: bool = True
    padded: bool = False  # whitespace may come first: after reasoning, or from SentencePiece

    @property
    def free_text(self) -> bool:
        return self.content is None and not self.must_call

    @property
    def skips_blanks(self) -> bool:
        """Whether whitespace at its start is markup."""
        return self.padded and not (self.content and self.content.may_start_blank)
