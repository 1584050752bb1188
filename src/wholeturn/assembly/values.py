"""Takes options out of their mapping, as values of the types that a dataclass declares."""

import contextlib
import dataclasses
import json
import re
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from wholeturn.assembly import vllm_flags
from wholeturn.assembly.flags import Options
from wholeturn.core.errors import SetupError

_Value = TypeVar("_Value")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")  # as in vLLM: 1k is 1000 and 1K is 1024


def flag_name(option: dataclasses.Field[Any]) -> str:
    return option.name.replace("_", "-")


def take(options: Options, group: type[_Value]) -> _Value:
    """Take a dataclass's fields out of `options`."""
    values = {}
    for option in dataclasses.fields(group):  # type: ignore[arg-type]
        if (value := pop(options, name := flag_name(option))) is not None:
            values[option.name] = convert(name, value, option.type)
    return group(**values)


def count(options: Options, name: str) -> int | None:
    """A positive number among vLLM's flags, which stays where it is."""
    value = options.get(name)
    return None if value is None else int(convert(name, value, Annotated[int, Field(ge=1)]))


def opposite(name: str) -> str:
    """vLLM takes --disable-x for --no-enable-x, and the reverse."""
    return re.sub(r"^(en|dis)able-", lambda found: "disable-" if found[1] == "en" else "enable-", name)


def pop(options: Options, name: str) -> Any:
    """An option's value, with dotted flags such as `--name.key value` merged into it."""
    value = options.pop(name, None)
    if (negated := opposite(name)) in options:
        value = not options.pop(negated)
    for dotted in [key for key in options if key.startswith(f"{name}.")]:
        inner = value = convert(name, value or {}, dict[str, Any])
        *path, last = dotted.split(".")[1:]
        for key in path:
            inner[key] = inner = dict(inner[key]) if isinstance(inner.get(key), dict) else {}
        leaf = options.pop(dotted)
        if last.endswith("+"):
            last, leaf = last[:-1], str(leaf).split(",")
        inner[last] = _json_or_text(leaf)
    return value


def _json_or_text(value: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(value)
    return value


def convert(name: str, value: Any, kind: Any) -> Any:
    kinds = {
        get_origin(part) or part
        for part in (kind, *get_args(kind))
        if isinstance(part, type) or get_origin(part)
    }
    if value is True and bool not in kinds:
        raise SetupError(f"--{name} needs a value")
    if dict in kinds or (tuple in kinds and name not in vllm_flags.LISTS):
        value = _json_or_text(value)
    if tuple in kinds and not isinstance(value, list | tuple):
        value = [value]
    if int in kinds and isinstance(value, str) and (size := _SIZE.fullmatch(value)):
        value = int(
            float(size[1]) * (1024 if size[2].isupper() else 1000) ** ("kmg".index(size[2].lower()) + 1)
        )
    try:
        return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValidationError as error:
        reason = "it takes a JSON object" if dict in kinds else error.errors()[0]["msg"].lower()
        shown = "" if "key" in name or "token" in name else f" {value!r}"
        raise SetupError(f"--{name}{shown}: {reason}") from None
