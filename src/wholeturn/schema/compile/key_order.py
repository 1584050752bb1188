"""Which required keys of a `response_format` keep their order, so that reasoning comes before the answer."""

from collections import defaultdict

from wholeturn.schema.read.algebra import Algebra
from wholeturn.schema.read.shapes import Objects, Shape, Values


def keys_in_order(union: list[Shape], algebra: Algebra) -> dict[Shape, list[str]]:
    """For each object of a union. A key is left free wherever holding it back could choose the branch."""
    branches = [shape for shape in union if isinstance(shape, Objects)]
    keys = {
        shape: [key for key in shape.needed if not _is_tag(shape, key, algebra, len(branches))]
        for shape in branches
    }
    leads: defaultdict[str, set[str | None]] = defaultdict(set)  # what comes before a key, in any branch
    for shape, needed in keys.items() if len(branches) > 1 else ():
        previous = dict(zip(needed[1:], needed, strict=False))
        for key in shape.keys:
            leads[key].add(previous.get(key))
    return {
        shape: [key for key in needed if len(leads[key]) <= 1]
        for shape, needed in keys.items()
        if _has_order(shape)
    }


def _is_tag(shape: Objects, key: str, algebra: Algebra, branches: int) -> bool:
    return branches > 1 and all(isinstance(values, Values) for values in algebra.shapes(shape.goal(key)))


def _has_order(shape: Objects) -> bool:
    """There is none if several schemas each list some of the keys. A serialiser that sorts keys destroys it
    too, which is certain when `required` still has another.
    """
    sorted_later = list(shape.properties) == sorted(shape.properties) and list(shape.required) != shape.needed
    return not (shape.unordered or sorted_later or len(shape.keys) > len(shape.properties))
