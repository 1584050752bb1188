"""Lark rules for members that may come in any order, each at most once.

A parametric rule keeps one bit for each member. It serves the keys of an object, in every encoding,
and the listed items of an array that must be unique.
"""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_BITS = 64  # of a rule's parameter in llguidance


@dataclass(frozen=True, slots=True)
class Once:
    """A member that may come once. Numbers are places in the list of members."""

    rule: str
    required: bool = False
    after: int | None = None  # a member that must have come
    early: str = ""  # another rule for it, which holds until one of `early_until` has come
    early_until: Sequence[int] = ()


def any_order(
    name: str,
    members: Sequence[Once],
    comma: str,
    other: str = "",
    *,
    least: int = 0,
    most: int | None = None,
) -> list[str]:
    """Lines that define the rule `name` as one or more members, with `comma` between them.

    `other` is a rule for members that may come any number of times; `least` and `most` do not count
    them. List the required members first: those past `MAX_BITS` are treated as `other`.
    """
    members, surplus = members[:MAX_BITS], [member.rule for member in members[MAX_BITS:]]
    other = " | ".join([*surplus, other] if other else surplus)
    lines = [f"{name}_other: {other}", f"{name}_others: ({comma} {name}_other)*"] if other else []
    if not members:
        return [*lines, f"{name}: {name}_other {name}_others"]
    required = _spans([bit for bit, member in enumerate(members) if member.required])
    enough = [f"is_ones({span})" for span in required] + [f"bit_count_ge(_, {least})"] * (least > 1)
    room = _room(members, most)
    whens = [_when(bit, member, room) for bit, member in enumerate(members)]
    moves = []
    for bit, (member, when) in enumerate(zip(members, whens, strict=True)):
        moves.append(f"{member.rule} {name}_rest::set_bit({bit}) %if {when}")
        if member.early:
            clear = [f"bit_clear({place})" for place in member.early_until if place < MAX_BITS]
            moves.append(f"{member.early} {name}_rest::set_bit({bit}) %if {_joined('and', [when, *clear])}")
    # `other` loops to the left, so that the parser's work does not grow with each one written.
    others = f"{name}_others" if other else ""
    # No comma unless something can follow it.
    more = f"not(is_ones([0:{len(members)}]))" if most is None else _joined("or", whens)
    starts = [f"{name}_next::0x0", *([f"{name}_other {name}_rest::0x0"] if other else [])]
    stop = others or '""'
    return [
        *lines,
        f"{name}_next::_: {' | '.join(moves)}",
        f"{name}_rest::_: {stop} %if {_joined('and', enough)} | {others} {comma} {name}_next::_ %if {more}",
        f"{name}: {' | '.join(starts)}",
    ]


def _when(bit: int, member: Once, room: str) -> str:
    conditions = [f"bit_clear({bit})"]
    conditions += [f"bit_set({member.after})"] if member.after is not None else []
    return _joined("and", conditions + ([room] if room and not member.required else []))


def _room(members: Sequence[Once], most: int | None) -> str:
    """When another optional member leaves room for the required ones, which are listed first."""
    required = sum(member.required for member in members)
    if most is None or most >= len(members):
        return ""
    return f"bit_count_lt([{required}:{len(members)}], {most - required})"


def _spans(bits: list[int]) -> list[str]:
    starts = [bit for bit in bits if bit - 1 not in bits]
    ends = [bit + 1 for bit in bits if bit + 1 not in bits]
    return [f"[{start}:{end}]" for start, end in zip(starts, ends, strict=True)]


def _joined(operator: str, conditions: list[str]) -> str:
    """As a balanced tree, since llguidance limits nesting."""
    if len(conditions) <= 1:
        return conditions[0] if conditions else "true"
    half = len(conditions) // 2
    return f"{operator}({_joined(operator, conditions[:half])}, {_joined(operator, conditions[half:])})"
