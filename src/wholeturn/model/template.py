"""A Jinja chat template, rendered as transformers renders it, without the seconds that it takes to import."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from wholeturn.conversation.capabilities import ReasoningForm
from wholeturn.core.request import IMAGE_MARK
from wholeturn.model.typescript import declare_tools


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML. llama.cpp's templates pass it the result of `map` as it is."""
    return json.dumps(
        list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **layout
    )


class Template:
    """A chat template, and the variables that every rendering gets."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        self._variables = variables
        # llama.cpp lets a template change a list. Such a template gets its own copy of the conversation.
        self._changes_lists = ".append(" in source

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.source, self._variables)

    @cached_property
    def compiled(self) -> jinja2.Template:
        sandbox = (
            jinja2.sandbox.SandboxedEnvironment
            if self._changes_lists
            else jinja2.sandbox.ImmutableSandboxedEnvironment
        )
        environment = sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters.update(tojson=_to_json, from_json=json.loads)
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        return environment.from_string(self.source)

    def render(self, variables: Mapping[str, Any]) -> str:
        variables = copy.deepcopy(variables) if self._changes_lists else variables
        return self.compiled.render({**self._variables, **self._extras(variables.get("tools")), **variables})

    def quotes(self, word: str) -> bool:
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    def _extras(self, tools: Any) -> dict[str, Any]:
        """Variables that a model's own tokenizer or server would add."""
        if "tools_ts_str" in self.source:
            return {"tools_ts_str": declare_tools(tools) if tools else None}
        if "+ functions" in self.source and "+ datetime" in self.source:  # FireFunction
            return {"functions": _to_json(tools or [], indent=4), "datetime": f"{datetime.now():%b %d %Y}"}
        return {}


def with_reasoning(message: dict[str, Any], reasoning: str, form: ReasoningForm) -> dict[str, Any]:
    if form == "part":
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
        return message | {"content": parts}
    if form == "thinking":
        if message["content"] and "tool_calls" in message:
            # gpt-oss refuses the two together before a call, and shows either one as reasoning.
            return message | {"thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
        return message | {"thinking": reasoning}
    return message | {"reasoning": reasoning, "reasoning_content": reasoning}


def with_parts(message: dict[str, Any], always: bool) -> dict[str, Any]:
    """Content as a list of parts, if it holds an image or the template takes nothing else."""
    content = message["content"]
    if not isinstance(content, str) or not (always or IMAGE_MARK in content):
        return message
    texts = [text for text in re.split(f"({IMAGE_MARK})", content) if text] or [""]
    parts = [{"type": "image"} if text == IMAGE_MARK else {"type": "text", "text": text} for text in texts]
    return message | {"content": parts}
