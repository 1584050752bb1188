"""Finds markup in a raw string that may be a slip, though the string was read to a proper end.

Markup that is data nearly always comes in pairs, or is quoted. What does neither is *suspect*, and only the
model can say whether it meant it.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice

import regex

from wholeturn.formats.encodings import ElementEncoding, LiteralEncoding, TaggedEncoding
from wholeturn.formats.layout import Layout
from wholeturn.formats.pieces import NEVER
from wholeturn.formats.quoting import is_mention

# `<a b>` opens, `</a>` and `<a|>` close, and `<|a|>` does each in turn.
_TAG = re.compile(r"<(?P<slash>/)?(?P<bar>\|)?(?P<name>[^<>\s=|]{1,64})[^<>\n]{0,128}>")
_MOST_MENTIONS = 16
Found = re.Match[str] | regex.Match[str]


def suspect_markup(layout: Layout, value: str, keys: Collection[str]) -> Found | None:
    """The first suspect tag in a string argument. `keys` are those that the tool lists."""
    encoding = layout.encoding
    own = layout.value_tags | layout.closing_tags
    if isinstance(encoding, ElementEncoding):
        own |= {f"<{slash}{key}>" for key in keys for slash in ("", "/")}
    elif last := re.search(r"</([\w-]+)>\s*\Z", value):
        own |= {last[0].strip()} if last[1] in keys else set()
    tags = list(_TAG.finditer(value))
    call = encoding.raw.quoted_call if isinstance(encoding, LiteralEncoding | TaggedEncoding) else NEVER
    quotes_a_call = call.as_text.pattern.search(value)
    # A pair of Gemma's quotes may be one string's end and the next one's start.
    pairs_are_suspect = isinstance(encoding, LiteralEncoding) and not quotes_a_call
    unpaired = _unpaired_names(tags)
    found: Iterator[Found]
    found = (
        tag for tag in tags if (pairs_are_suspect or tag["name"] in unpaired) and _is_one_of(tag[0], own)
    )
    if isinstance(encoding, TaggedEncoding) and not quotes_a_call:
        # Paired or not, one of this tool's own keys is suspect outside a quoted call.
        openers = layout.key_markup.as_text.pattern.finditer(value)
        found = chain(found, (opener for opener in openers if opener["key"] in keys))
    for tag in islice(found, _MOST_MENTIONS):
        if not is_mention(value[: tag.start()], value[tag.end() : tag.end() + 2]):
            return tag
    return None


def _is_one_of(tag: str, own: Collection[str]) -> bool:
    """The format's tags are spelled with no key in them."""
    return tag in own or re.sub(r"""(?<==)(["']?)[^"'>]*""", r"\1", tag, count=1) in own


def _unpaired_names(tags: list[re.Match[str]]) -> set[str]:
    depths, unpaired = Counter[str](), set[str]()
    for tag in tags:
        name, is_quote = tag["name"], tag["bar"] and tag[0].endswith("|>")
        closes = depths[name] if is_quote else tag["slash"] or tag[0].endswith("|>")
        depths[name] += -1 if closes else 1
        if depths[name] < 0:
            unpaired.add(name)
    return unpaired | {name for name, depth in depths.items() if depth}
