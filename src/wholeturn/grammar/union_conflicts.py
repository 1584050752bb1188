"""Unions whose alternatives disagree on whether a key holds raw text.

The lexer follows raw text as far as it goes and never backs up, so an alternative that wants a number or a
list there would be lost to another that wants a string. It therefore admits strings too,
until a member has ruled the other out. The parser then reads the text as the alternative that is left.
"""

from dataclasses import dataclass

from wholeturn.formats.value_schema import Node, ValueSchema

_MOST_ALTERNATIVES = 32  # each is compared with every other


@dataclass(frozen=True, slots=True)
class UnionConflict:
    """The strings that a key must also admit, until one of some keys has come."""

    strings: ValueSchema
    settled_by: list[str]  # keys


def union_conflicts(
    union: ValueSchema, node: Node, values: dict[str, ValueSchema]
) -> dict[str, UnionConflict]:
    """For the keys of the alternative `node` that need one. `values` are its members."""
    if len(union.objects) > _MOST_ALTERNATIVES:
        return {}
    others = [union.child(other) for other in union.objects if other is not node]
    theirs = [{key: other.member(key) for key in values} for other in others]
    found = {}
    for key, value in values.items():
        taking_strings = [members for members in theirs if "string" in members[key].kinds]
        if taking_strings and value.kinds != {"string"} and not value.accepts_any_string:
            strings = [branch for members in taking_strings for branch in _strings(members[key])]
            settled_by = [
                k for k in values if all(_are_apart(values[k], members[k]) for members in taking_strings)
            ]
            found[key] = UnionConflict(union.child({"anyOf": strings}), settled_by)
    return found


def _strings(value: ValueSchema) -> list[Node]:
    """A string with limits may hide a longer value that begins as it could, so it counts as any string."""
    if any("enum" not in branch and branch["type"] == "string" for branch in value.branches):
        return [{"type": "string"}]
    return [{"enum": [listed for listed in value.listed_values if isinstance(listed, str)]}]


def _are_apart(ours: ValueSchema, theirs: ValueSchema) -> bool:
    """Whether our member rules theirs out, as a tag does, or a key that they may not hold."""
    if not theirs.branches:
        return True
    if not all("enum" in branch for branch in (*ours.branches, *theirs.branches)):
        return False
    return set(map(str, ours.listed_values)).isdisjoint(map(str, theirs.listed_values))
