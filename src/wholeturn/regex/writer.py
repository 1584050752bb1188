"""Writes a tree in llguidance's dialect, which has no anchors or look-around.

What is written matches whole texts, and never fewer than the tree does.
"""

from collections.abc import Callable, Sequence

from wholeturn.regex import tree
from wholeturn.regex.tree import Ahead, Anchor, Chars, Concat, Either, Regex, Repeat, Roughly


def _set(chars: Chars) -> str:
    ranges = chars.ranges
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _char(ranges[0][0])
    if ranges == tree.ANY_CHAR.ranges:
        return "(?s:.)"
    spans = (_char(low) + (f"-{_char(high)}" if high > low else "") for low, high in ranges)
    return f"[{''.join(spans)}]" if ranges else r"[^\s\S]"


def write(node: Regex, spell: Callable[[Chars], str] = _set) -> str:
    """The regex, with no `/` or line break in it. Assertions are left out. `spell` writes one character."""
    match node:
        case Chars():
            return spell(node)
        case Concat(items):
            return "".join(write(item, spell) for item in items)
        case Either(items):
            return f"(?:{'|'.join(write(item, spell) for item in items)})"
        case Repeat(item, least, most):
            body = write(item, spell)
            return (body if isinstance(item, Chars | Either) else f"(?:{body})") + counts(least, most)
        case Roughly(item):
            return write(item, spell)
        case Anchor() | Ahead():
            return ""


def counts(least: int, most: int | None) -> str:
    if most is not None and most > 10**9:
        most = None  # llguidance counts in 32 bits, and no output is that long
    short = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return short.get((least, most)) or f"{{{least},{'' if most is None else most}}}"


def _char(code: int) -> str:
    char = chr(code)
    if char.isascii() and (char.isalnum() or char in " _,:;=@!%'\""):
        return char
    return f"\\{char}" if char in r".+*?()|[]{}^$-\#&~" else f"\\x{{{code:x}}}"


def is_plain(node: Regex) -> bool:
    """Whether `write` loses nothing."""
    return not any(isinstance(part, Anchor | Ahead | Roughly) for part in tree.walk(node))


def without_edge_anchors(node: Regex, padding: Regex = tree.EMPTY) -> Regex:
    """Drop `^` and `$` at the edges, and put `padding` at each edge that has none."""
    return _edge(_edge(node, padding, Anchor("start")), padding, Anchor("end"))


def anywhere(node: Regex) -> Regex:
    """The texts that hold a match, which is what JSON Schema's `pattern` asks."""
    return without_edge_anchors(node, tree.ANY_TEXT)


def _edge(node: Regex, padding: Regex, anchor: Anchor) -> Regex:
    def join(outermost_first: Sequence[Regex]) -> Regex:
        ordered = outermost_first if anchor.kind == "start" else outermost_first[::-1]
        parts = (item.items if isinstance(item, Concat) else (item,) for item in ordered)
        return Concat(tuple(part for group in parts for part in group))

    def anchored(part: Regex) -> bool:
        return any(isinstance(inner, Anchor) and inner.kind == anchor.kind for inner in tree.walk(part))

    if not anchored(node):
        return join([padding, node])
    match node:
        case Anchor():
            return tree.EMPTY
        case Either(items):
            return Either(tuple(_edge(item, padding, anchor) for item in items))
        case Repeat(item, 0, 1):
            return Either((_edge(item, padding, anchor), padding))
        case Repeat(item, 1, 1):
            return _edge(item, padding, anchor)
        case Concat(items):
            first, *rest = items if anchor.kind == "start" else items[::-1]
            return join([_edge(first, padding, anchor), *rest])
    return join([padding, node])


def terminal(node: Regex) -> tuple[str, bool]:
    """A Lark terminal for whole matches, and whether it is exact.

    A look-ahead in the outermost sequence sees the whole rest, so it becomes an intersection.
    """
    return _intersected(without_edge_anchors(node))


def _intersected(node: Regex) -> tuple[str, bool]:
    items = node.items if isinstance(node, Concat) else (node,)
    at = next((at for at, item in enumerate(items) if isinstance(item, Ahead)), None)
    if at is None or not isinstance(ahead := items[at], Ahead):
        return slashed(node), is_plain(node)
    before = Concat(items[:at])
    rest, exact = _intersected(Concat(items[at + 1 :]))
    seen = _edge(ahead.item, tree.ANY_TEXT, Anchor("end"))
    if is_plain(seen):
        rest = f"({rest}) & {'' if ahead.wanted else '~'}{slashed(seen)}"
    return f"{slashed(before)} ({rest})", exact and is_plain(seen) and is_plain(before)


def slashed(node: Regex) -> str:
    text = write(node)
    return f"/{text}/" if text else '""'
