"""Options as people write them for vLLM, read into one mapping from a flag's name to its value.

argparse cannot do this: most flags are vLLM's, and it would take their values for the model.
"""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from wholeturn.assembly import vllm_flags
from wholeturn.core.errors import SetupError

# Keys are names without their dashes, such as "max-model-len" or "speculative-config.method".
# Short flags that only vLLM reads keep theirs. Values are text, or whatever YAML or Python gave.
Options = dict[str, Any]

_FLAG = re.compile(r"--?[A-Za-z]")
_OUR_SWITCHES = frozenset({"drafts", "help", "page", "show-schema", "stream-arguments"})
_NOT_DECIMAL = re.compile(r"^0\d|:")  # YAML would read 012 as 10, and 1:30 as 90
_GUARDS = ("api-key", "ssl-certfile", "ssl-cert-reqs")
_ALWAYS_TEXT = vllm_flags.LISTS | {"model", "revision", "tokenizer", "tokenizer-revision", "upstream-api-key"}


def from_command_line(words: Sequence[str]) -> Options:
    options: Options = {}
    models: list[str] = []
    rest, last_list = deque(words), []
    while rest:
        word = rest.popleft()
        if word == "--":
            models += rest
            break
        if not _FLAG.match(word):
            models.append(word)
            continue
        flag, equals, attached = word.partition("=")
        name = _name(flag)
        value: Any = attached if equals else True
        if name in vllm_flags.LISTS:
            value = last_list = [attached] if equals else _take(rest, len(rest))
            if not value:
                raise SetupError(f"{flag} needs a value")
        elif not equals and not _is_switch(name) and (taken := _take(rest, 1)):
            value = taken[0]
        if name.endswith("+") and name in options:  # vLLM's way to add to a list inside JSON
            value = f"{options[name]},{value}"
        elif name == "upstream" and value is not True:
            value = [*options.get(name, ()), value]
        elif name == "upstream":
            raise SetupError(f"{flag} needs a value")
        _put(options, name, value)

    if len(models) + ("model" in options) > 1:
        raise SetupError(f"give one model: {models[-1]!r} belongs to no flag, and would be a second")
    options = _over_config(options | {"model": models[0]} if models else options)
    if "model" not in options and len(last_list) > 1:
        raise SetupError("give the model first: at the end it reads as one more value of the flag before it")
    return options


def from_keywords(keywords: Mapping[str, Any]) -> Options:
    return _over_config(_named(keywords))


def to_command_line(options: Options) -> list[str]:
    """The options as arguments for vLLM, written so that no value can be read as a flag."""
    words = []
    for name, value in options.items():
        flag = spelled(name)
        if isinstance(value, bool) and "." not in name:
            words += [flag] if value else [] if name in vllm_flags.WITHOUT_NEGATION else [f"--no-{name}"]
        elif name in vllm_flags.LISTS:
            items = [_text(item) for item in (value if isinstance(value, list | tuple) else [value])]
            if any(_FLAG.match(item) for item in items):
                raise SetupError(f"a value of {flag} cannot start with a dash")
            words += [flag, *items] if items else []
        else:
            text = _text(value)
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words


def spelled(name: str) -> str:
    return name if name.startswith("-") else f"--{name}"


def _name(flag: str) -> str:
    stem, dot, path = flag.partition(".")
    if stem.startswith("--") or not stem.startswith("-"):
        stem = stem.lstrip("-").replace("_", "-")
    return {"-h": "help", **vllm_flags.SHORT}.get(stem, stem) + dot + path


def _is_switch(name: str) -> bool:
    if name.startswith(vllm_flags.SWITCH_PREFIXES):
        return name not in vllm_flags.NOT_SWITCHES
    return name in vllm_flags.SWITCHES | _OUR_SWITCHES or (name.startswith("-O") and name != "-O")


def _take(words: deque[str], most: int) -> list[str]:
    taken: list[str] = []
    while words and len(taken) < most and words[0] != "--" and not _FLAG.match(words[0]):
        taken.append(words.popleft())
    return taken


def _put(options: Options, name: str, value: Any) -> None:
    if _is_switch(name) and isinstance(value, str):
        if value.lower() not in ("true", "false"):
            raise SetupError(f"{spelled(name)} is a switch, and does not take {value!r}")
        value = value.lower() == "true"
    if name.startswith("no-"):
        name, value = name.removeprefix("no-"), not value
    options.pop(name, None)  # a repeated flag moves to the end, as on a command line
    options[name] = value


def _named(keywords: Mapping[str, Any]) -> Options:
    options: Options = {}
    for key, value in keywords.items():
        if value is not None:
            _put(options, _name(str(key)), str(value) if isinstance(value, Path) else value)
    return options


def refuse_blank_guards(written: Mapping[str, Any]) -> None:
    """Refuse a security flag with no value, as an unset variable leaves in YAML: it would open the server."""
    for key, value in written.items():
        if value in (None, "") and (name := _name(str(key))) in _GUARDS:
            raise SetupError(f"{name} is empty: if it comes from a variable, that variable is not set")


class _AsTyped(yaml.SafeLoader):
    """Reads a flag's value as the command line would: `012345`, `3.10` and a key of `no` stay as they are.

    Inside a mapping, which becomes JSON, YAML's types hold where JSON has them too.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
            node.value = [(key, _as_typed(_name(str(key.value)), value)) for key, value in node.value]
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind in ("timestamp", "value") or (kind == "int" and _NOT_DECIMAL.search(node.value)):
            return node.value
        return super().construct_object(node, deep)


def _as_typed(name: str, node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.SequenceNode) and name in vllm_flags.LISTS:
        return yaml.SequenceNode(node.tag, [_as_typed(name, item) for item in node.value])
    kind = node.tag.rpartition(":")[2]
    is_text = kind in ("int", "float", "timestamp") or (kind == "bool" and name in _ALWAYS_TEXT)
    return yaml.ScalarNode("tag:yaml.org,2002:str", node.value) if is_text and not _is_switch(name) else node


def _over_config(options: Options) -> Options:
    if (file := options.pop("config", None)) is None:
        return options
    try:
        content = yaml.load(Path(str(file)).expanduser().read_bytes(), _AsTyped) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read --config {file}: {error}") from error
    if not isinstance(content, dict) or "config" in (filed := _named(content)):
        raise SetupError(f"--config {file} must map flags to values, and cannot name another file")
    refuse_blank_guards({key: value for key, value in content.items() if _name(str(key)) not in options})
    if filed.get("json-layout") == "fixed":  # version 1 of the file could name this layout
        filed["json-layout"] = "natural"
    return {name: value for name, value in filed.items() if name not in options} | options


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | list | tuple | bool) else str(value)
