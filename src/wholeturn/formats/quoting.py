"""Where a marker is only quoted, judged by the text before it.

Where the grammar and the parser must agree, a rule is one regex that both llguidance and Python read.
"""

import re
from collections.abc import Iterable
from difflib import get_close_matches


def _fence(sign: str) -> str:
    """A run of three or more opens it, and one as long closes it. Runs beyond four count as four."""
    text = f"[^{sign}]+"
    short, long = (f"{text}(?:{sign}{{1,{n - 1}}}{text})*{sign}{{{n},}}" for n in (3, 4))
    return f"{sign}{{3}}{short}|{sign}{{4,}}{long}"


def _outside_code() -> str:
    # Each part begins and ends with a whole run of its sign, so two of one kind never touch.
    ticks = rf"(?:`{{1,2}}(?:<[^`]*|[^`\n<][^`\n]*)`+|{_fence('`')})"
    tildes = f"(?:~{{1,2}}|{_fence('~')})"
    parts = f"(?:{ticks}(?:{tildes}{ticks})*{tildes}?|{tildes}(?:{ticks}{tildes})*{ticks}?)"
    span_left_open = rf"(?:{ticks}?(?:{tildes}{ticks})*{tildes})?`{{1,2}}(?:[^`\n<][^`\n]*)?\n"
    return f"[^`~]*(?:(?:{parts}[^`~]|{span_left_open})[^`~]*)*{parts}?"


# Text that does not end inside a Markdown code span or fence. A span ends with its line at the latest,
# unless it begins with a tag: a call that it quotes may take several lines.
OUTSIDE_CODE = re.compile(_outside_code())
QUOTE_CHARS = 128  # how far back `opening_quote` can reach
_AFTER_QUOTE = re.compile(r"""(?:^|[\s(=\[])["'“‘(*]+\Z""")
_IN_SENTENCE = re.compile(r"[\w,] \Z")
_AFTER_SIGN = re.compile(r"[^\s.!?] \Z")
_LIST_NUMBER = re.compile(r"(?:\A|\n) *\d+\. \Z")
_UNSPACED = re.compile("[\u3040-\u30ff\u4e00-\u9fff]{2}")  # Chinese and Japanese put no space around a word
_PLAIN_PAIR = re.compile("[^`~]{2}")
# Each kind of code that a text may end in: a short text that does so too, and what ends that code.
_OPEN_CODE = [("", ""), ("`x", "\n"), ("`<", "` ")]
_OPEN_CODE += [(f"{fence}x", f"{fence} ") for fence in ("```", "````", "~~~", "~~~~")]
_SIMILARITY = 0.75  # `</param>` resembles `</parameter>`, and `</think>` does not resemble `</invoke>`


def shortened(text: str) -> str:
    """A short text after which the same markup counts as quoted. It keeps the cost of a check level."""
    if len(text) < 4 * QUOTE_CHARS or not (cut := _PLAIN_PAIR.search(text, len(text) - 2 * QUOTE_CHARS)):
        return text
    head, rest = text[: cut.start() + 1], text[cut.start() + 1 :]
    return next((stub for stub, end in _OPEN_CODE if OUTSIDE_CODE.fullmatch(head + end)), head) + rest


def is_quoted(before: str) -> bool:
    """Whether the markup that follows this text stands in code, or behind an opening quote."""
    return bool(_AFTER_QUOTE.search(before[-QUOTE_CHARS:])) or not OUTSIDE_CODE.fullmatch(before)


def is_mention(before: str, after: str) -> bool:
    """Whether markup between these texts is quoted, or stands where a word of a sentence would."""
    end = before[-2:]
    begins_sentence = not end[-1:].strip() and re.match(" [a-z]", after)
    in_sentence = _IN_SENTENCE.match(end) or _UNSPACED.match(end[-1:] + after[:1])
    after_sign = _AFTER_SIGN.match(end) or _LIST_NUMBER.search(before[-QUOTE_CHARS:])
    stands_alone = after_sign and not after[:1].isalnum()
    return bool(in_sentence or begins_sentence or stands_alone) or is_quoted(before)


def resembles(tag: str, tags: Iterable[str]) -> bool:
    """Whether `tag` is one of `tags`, or a misspelling of one."""
    return bool(get_close_matches(tag, list(tags), 1, _SIMILARITY))


def opening_quote(block_open: str, block_close: str) -> re.Pattern[str]:
    """Text after which the marker that closes a block is quoted, as in "`</think>`" or "`<think>…</think>`".

    This is narrower than `OUTSIDE_CODE`: a stray backtick must not keep reasoning from ending.
    """
    # Neither marker may begin between the two: counts that overlap would drain the lexer's fuel.
    firsts = block_open.strip()[:1] + block_close.strip()[:1]
    opener, stop = ("".join(map(_escaped, text)) for text in (block_open.strip(), firsts))
    quoted = rf"""[ \n(][`"'](?:{opener}[^`"'\n{stop}]{{0,40}})?"""
    # With no quote, only a pair is sure: around one word, or before a space, where no thought would end.
    paired = rf"""(?:[ "'(]|`\n?){opener}(?:[^ \n{stop}]{{0,16}}|[^\n{stop}]{{0,16}} )"""
    return re.compile(f"(?:{quoted}|{paired})" if opener else quoted)


def _escaped(char: str) -> str:
    return rf"\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char
