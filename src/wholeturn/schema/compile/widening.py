"""Widens a normal form, so that masks hold the structure of a value and leave its scalars to be judged.

A mask that refuses `21 July` in a date does not make the model think again: it goes on to `2117-07-07`. So
wherever a scalar goes, the model may write any string, number or null. Two kinds of limit stay in the masks.
A union's tag still selects its branch. And long prose keeps its length, so that it can be streamed.
A list of scalars gets room for one item too many, which shows whether the conversation has more of them.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from wholeturn.schema.compile.keywords import DISTINCT, other_than
from wholeturn.schema.compile.numbers import BARE_TEXT

Node = Mapping[str, Any]
_STRING, _NUMBER, _BOOLEAN, _NULL = ({"type": kind} for kind in ("string", "number", "boolean", "null"))
_BARE_TEXT = {"type": "number", BARE_TEXT: True}
_MAX_TAG_CHARS = 2000  # of one union; beyond this its tags stay exact


def widen(normal: Node, prose_chars: float) -> dict[str, Any]:
    """A limit on a string's length stays if it is over `prose_chars`."""
    widener = _Widener(normal.get("$defs", {}), prose_chars)
    top = {key: value for key, value in normal.items() if key != "$defs"}
    match top:
        case {"anyOf": [True | {"$ref": _} as only]}:
            wide = {"anyOf": [widener.value(only)]}
        case _:
            wide = dict(widener.value(top))
    definitions = {
        name: widener.with_containers(_branches(body))
        for name, body in normal.get("$defs", {}).items()
        if any(map(_is_container, _branches(body)))
    }
    return wide | ({"$defs": definitions} if definitions else {})


class _Widener:
    def __init__(self, definitions: Mapping[str, Node], prose_chars: float) -> None:
        self._definitions = definitions
        self._prose_chars = prose_chars
        self._shared: dict[str, Node] = {}  # a grammar has one rule for each node

    def value(self, node: Any, optional: bool = False) -> Any:
        if isinstance(node, bool):
            return node
        if self._are_scalars(node):
            return self._scalars(self._resolved(node))
        wide = node if "$ref" in node else self.with_containers(self._resolved(node))
        return {"anyOf": [wide, _NULL]} if optional else wide

    def with_containers(self, branches: list[Node]) -> Node:
        """Beside a container, a scalar gains no other type: in some encodings a string would hide it."""
        tags = self._tags([branch for branch in branches if branch.get("type") == "object"])
        options: list[Node] = [self._container(branch, tags) for branch in branches if _is_container(branch)]
        kinds = _kinds(branches)
        options += [self._string(branches)] if "string" in kinds else []
        options += [node for node in (_NUMBER, _BOOLEAN, _NULL) if node["type"] in kinds]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _resolved(self, node: Node) -> list[Node]:
        return _branches(self._definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node)

    def _are_scalars(self, node: Any) -> bool:
        return not isinstance(node, bool) and not any(map(_is_container, self._resolved(node)))

    def _scalars(self, branches: list[Node]) -> Node:
        kinds = _kinds(branches)
        # Without its quotes, `12 Main St` must not be cut to a number.
        options = [self._string(branches), _NUMBER if kinds & {"number", "boolean"} else _BARE_TEXT, _NULL]
        options += [_BOOLEAN] if "boolean" in kinds else []
        return self._shared.setdefault(repr(options), {"anyOf": options})

    def _string(self, branches: list[Node]) -> Node:
        match [branch for branch in branches if "string" in _kinds([branch])]:
            case [only] if only.keys() <= {"type", "minLength", "maxLength"}:
                limits = (word for word in only if word != "type" and only[word] > self._prose_chars)
                return _STRING | {word: only[word] for word in limits}
        return _STRING

    def _container(self, node: Node, tags: Mapping[str, Node | None]) -> Node:
        wide = dict(node)
        for keyword, held in node.items():
            if keyword in ("items", "additionalProperties"):
                wide[keyword] = self.value(held)
            elif keyword == "prefixItems":
                wide[keyword] = [self.value(item) for item in held]
            elif keyword == "patternProperties":
                wide[keyword] = {key: self.value(value) for key, value in held.items()}
        if (
            node.get("maxItems")
            and not ({"prefixItems", DISTINCT} & node.keys())
            and self._are_scalars(node.get("items", True))
        ):
            wide["maxItems"] += 1
        required = set(node.get("required", ()))
        if "properties" in node:
            wide["properties"] = {
                key: {"anyOf": [*self._resolved(value), *filter(None, [tags[key]])]}
                if key in tags and self._listed(value)
                else self.value(value, optional=key not in required)
                for key, value in node["properties"].items()
            }
        return wide

    def _listed(self, node: Any) -> list[Any]:
        branches = [] if isinstance(node, bool) else self._resolved(node)
        return [v for b in branches for v in b["enum"]] if all("enum" in b for b in branches) else []

    def _tags(self, objects: list[Node]) -> dict[str, Node | None]:
        """For each key whose listed values tell these branches apart, the strings that none of them lists."""
        lists: defaultdict[str, list[list[Any]]] = defaultdict(list)
        for node in objects if len(objects) > 1 else ():
            for key, value in node.get("properties", {}).items():
                if listed := self._listed(value):
                    lists[key].append(listed)
        tags: dict[str, Node | None] = {}
        for key, found in lists.items():
            if any(listed != found[0] for listed in found):
                words = frozenset(word for listed in found for word in listed if isinstance(word, str))
                is_small = 0 < len(text := "".join(words)) <= _MAX_TAG_CHARS and text.isprintable()
                tags[key] = {"type": "string", "pattern": other_than(words)} if is_small else None
        return tags


def _branches(node: Node) -> list[Node]:
    return list(node.get("anyOf", [node]))


def _is_container(node: Node) -> bool:
    return node.get("type") in ("object", "array")


def _kinds(branches: list[Node]) -> set[str]:
    names = {str: "string", bool: "boolean", type(None): "null"}
    kinds = {names.get(type(value), "number") for branch in branches for value in branch.get("enum", ())}
    return kinds | {branch["type"].replace("integer", "number") for branch in branches if "type" in branch}
