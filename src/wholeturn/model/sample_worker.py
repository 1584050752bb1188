"""Renders the sample turns. A template is a stranger's code, so this runs as a bounded process."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from jinja2 import TemplateSyntaxError

from wholeturn.formats.learning import samples
from wholeturn.formats.learning.example import Example
from wholeturn.formats.learning.samples import NAMES, QUESTION, SAMPLES, Rendered, Sample
from wholeturn.model.bounded import limit_this_process
from wholeturn.model.template import Template

_EITHER = (False, True)
_MAX_TURN_CHARS = 4000
_REMINDER_WORDS = 20
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_text", "thinking", "thought", "analysis")
_NO_QUESTION = "it leaves out the user's message"
_PLAIN_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A value."} for key in samples.KEYS},
    "required": [],
}


@dataclass(frozen=True, slots=True)
class _Form:
    """One of the ways in which templates want a conversation."""

    template: Template
    always_reasoning: bool  # as a field, even if it is empty
    parts: bool
    parameters: dict[str, Any]
    ids: tuple[str, ...]
    arguments_as_text: bool
    example: Example | None = None  # for a template that writes no calls, which then go in the content
    reminder: str = ""  # instructions that the template puts after the last message, whatever that is

    def whole(self, *messages: dict[str, Any], thinking: bool = True, answering: bool = False) -> str:
        tools = [{"name": name, "description": "A tool.", "parameters": self.parameters} for name in NAMES]
        variables = {
            "messages": [{"role": "user", "content": self._content(QUESTION)}, *messages],
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "add_generation_prompt": answering,
            "enable_thinking": thinking,
            "thinking": thinking,
        }
        return self.template.render(variables)

    def render(self, *messages: dict[str, Any], thinking: bool = True, answering: bool = False) -> str:
        whole = self.whole(*messages, thinking=thinking, answering=answering)
        _, question, rest = whole.rpartition(QUESTION)
        if not question:
            raise ValueError(_NO_QUESTION)
        return rest.replace(self.reminder, "")[:_MAX_TURN_CHARS]

    def without_reminder(self) -> "_Form":
        """Command R's template has one."""
        rest = re.sub(r"^\s*<[^<>]+>", "", self.render())  # the first tag ends the user's message
        return replace(self, reminder=rest) if len(rest.split()) > _REMINDER_WORDS else self

    def turn(self, sample: Sample) -> str:
        answer: dict[str, Any] = {"role": "assistant", "content": self._content(sample.text)}
        following = {"role": "user", "content": self._content(samples.FOLLOW_UP)}
        if sample.calls and self.example:
            answer["content"] = self._content(sample.text + self.example.spell(sample.calls))
        elif sample.calls:
            encode = json.dumps if self.arguments_as_text else dict
            answer["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
                for id, name, arguments in zip(self.ids, NAMES, sample.calls, strict=False)
            ]
            result = self._content(samples.RESULT)
            following = {"role": "tool", "tool_call_id": self.ids[0], "name": NAMES[0], "content": result}
        fields = dict.fromkeys(_REASONING_FIELDS, sample.reasoning)
        if not sample.reasoning:
            answer |= fields if self.always_reasoning else {}
            return self.render(answer, *[following] * sample.followed, thinking=sample.thinking)
        written = self.render(answer | fields)
        if sample.reasoning in written or "'thinking'" not in self.template.source.replace('"', "'"):
            return written
        parts = [{"type": "thinking", "thinking": sample.reasoning}, {"type": "text", "text": sample.text}]
        as_parts = self.render(answer | {"content": parts})
        return written if "type" in as_parts else as_parts

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self.parts else text


def render_samples(template: Template) -> Rendered:
    try:
        _ = template.compiled  # Jinja evaluates constant expressions here, so this too must be bounded
    except TemplateSyntaxError as error:
        return Rendered([], {}, fault=f"is not valid Jinja, at line {error.lineno}: {error}")
    numbered = tuple(f"functions.{name}:{n}" for n, name in enumerate(NAMES))  # Kimi's ids hold the name
    forms = [
        _Form(template, *choices)
        for choices in product(
            _EITHER, _EITHER, (samples.PARAMETERS, _PLAIN_PARAMETERS), (samples.IDS, numbered), _EITHER
        )
    ]
    errors: list[str] = []

    def attempt(form: _Form, name: str | None = None, thinking: bool = True) -> str | None:
        try:
            return form.turn(SAMPLES[name]) if name else form.render(thinking=thinking, answering=True)
        except MemoryError:
            raise
        except Exception as error:  # templates raise anything, RecursionError included
            errors.append(str(error)[:200] or type(error).__name__)
            return None

    def writes_a_call(form: _Form, quoted: bool = False) -> bool:
        written = attempt(form, "one string") or ""
        return all(word in written for word in (NAMES[0], samples.KEYS[0])) and (
            quoted or '\\"' not in written
        )

    calling = next(filter(writes_a_call, forms), None)
    refusal = errors[0] if len(errors) == len(forms) else ""
    calling = calling or (forms[0] if writes_a_call(forms[0], quoted=True) else None)
    form = calling or next((form for form in forms if attempt(form) is not None), forms[0])
    with suppress(Exception):  # each sample below finds out for itself what the template raises
        form = replace(form, example=None if calling else Example.find(form.whole())).without_reminder()
    wanted = [name for name, sample in SAMPLES.items() if calling or form.example or not sample.calls]
    turns = {name: turn for name in wanted if (turn := attempt(form, name)) is not None}
    prompts = [prompt for on in (True, False) if (prompt := attempt(form, thinking=on)) is not None]
    long_ids = replace(form, ids=("call_0123456789ab",))
    short_ids = calling and attempt(long_ids, "one string") is None
    ids = "numbered" if form.ids == numbered else "alnum9" if short_ids else "random"
    drops_question = not prompts and not turns and _NO_QUESTION in errors
    fault = f"leaves out the user's message. It begins {template.source[:60]!r}" if drops_question else ""
    return Rendered(prompts, turns, ids, refusal, fault, by_example=bool(form.example))


if __name__ == "__main__":
    limit_this_process()
    given = json.load(sys.stdin)
    json.dump(asdict(render_samples(Template(given["source"], given["variables"]))), sys.stdout)
