"""The rows of a table as people lay it out, and the kinds of text that their cells hold.

`headers` and `totals` tell the records from the other rows. They never guess at a row that may be either:
the run stops, and names it.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from wholeturn.core.errors import SetupError

NUMBER = re.compile(r"(?:[A-Z]{3} |[^\w\s(-]{1,2} ?)?[-+(]?[^\w\s]?\d[\d.,'’\s]*\)? ?(?:[A-Z]{3}|[^\w\s])?")
NO_VALUE = re.compile(r"(?i)\W*|#?n/?a|nan|null|none|unknown|tbd|pending|missing|not? [a-z]{3,12}")
FIGURE_CHARS = 40  # longer text is never a number or a date
_DATE_OR_TIME = re.compile(
    r"[^\w\s]{0,2} ?\d[\d\W T]*(?:Z|[AP]M)?|(?:\d\d?[ -])?[A-Z][a-z]{2,8}[ -]\d[\d, -]+"
)


@dataclass(frozen=True)
class Row:
    """The cells of a row that is not empty, with the number of the line at which it starts."""

    line: int
    cells: list[str]
    fault: str | None = None
    is_bold: bool = False  # in a workbook
    is_prose: bool = False  # in CSV: a space follows a separator, as in a sentence
    skipped_above: int = 0  # lines straight above it that the user has left out

    @cached_property
    def filled(self) -> dict[int, str]:
        """The cells that are not empty, by column."""
        return {at: text for at, cell in enumerate(self.cells) if (text := cell.strip())}

    @property
    def first(self) -> str:
        return next(iter(self.filled.values()), "")

    @property
    def is_labelled_value(self) -> bool:
        """Whether it is like "Printed:", "1 May"."""
        return [cell.endswith(":") for cell in self.filled.values()] == [True, False]

    @property
    def height(self) -> int:
        return 1 + sum(cell.count("\n") for cell in self.cells)

    def stands_apart_from(self, above: "Row") -> bool:
        """Whether an empty line lies between them."""
        return self.line - self.skipped_above > above.line + above.height


@dataclass(frozen=True, slots=True)
class TableOptions:
    """What the user has said about a table. Lines are counted from 1, as in a spreadsheet."""

    columns: Collection[str] = ()  # those that the user has named
    id_column: str = "id"
    header_line: int | None = None  # 0: the table has none
    skip_lines: Collection[int] = ()
    keep_lines: Collection[int] = ()
    notes: dict[str, None] = field(default_factory=dict)  # what was assumed while reading, in order

    @property
    def known(self) -> set[str]:
        """Names that the header is likely to have, in lower case."""
        return {name.lower() for name in self.columns} or {"id", "text"}

    def known_among(self, cells: Collection[str]) -> set[str]:
        return self.known & {cell.strip().lower() for cell in cells}

    def note(self, text: str) -> None:
        self.notes[text] = None


def is_figure(cell: str) -> bool:
    """Whether it is a number, an amount, a date or a time."""
    return len(cell) < FIGURE_CHARS and bool(_DATE_OR_TIME.fullmatch(cell) or NUMBER.fullmatch(cell))


def has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def ambiguous(row: Row, what: str) -> SetupError:
    return SetupError(
        f"line {row.line} may be {what}, and not a record: {', '.join(row.filled.values())!r:.200}. "
        f"Give --skip-line {row.line} to leave it out, or --keep-line {row.line} to read it"
    )
