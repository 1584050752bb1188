"""A Jinja chat template, rendered as transformers renders it, without the seconds that it takes to import."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # Jinja's own filter escapes HTML


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        self._variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.source, self._variables)

    @cached_property
    def compiled(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters.update(tojson=_to_json, from_json=json.loads)
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        return environment.from_string(self.source)

    def render(self, variables: Mapping[str, Any]) -> str:
        return self.compiled.render({**self._variables, **variables})
