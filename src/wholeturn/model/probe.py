"""Tries a chat template on short conversations, to see how it writes a turn and what it can show.

Templates of one family differ, and many take the wrong form without complaint: they encode JSON twice,
or drop a call. A template is a stranger's code, so `probe_template` runs in a bounded process.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_args

from jinja2 import TemplateSyntaxError

from wholeturn.conversation.capabilities import ReasoningForm, TemplateCapabilities
from wholeturn.conversation.effort import EFFORTS, OFF
from wholeturn.core.request import IMAGE_MARK
from wholeturn.formats.learning import samples
from wholeturn.formats.learning.example import Example
from wholeturn.formats.learning.samples import KEYS, NAMES, QUESTION, SAMPLES, VALUES, Rendered, Sample
from wholeturn.model.template import Template, with_parts, with_reasoning

Json = dict[str, Any]

HARD_ARGUMENTS = {KEYS[0]: f'{VALUES[0]} "x"', "zqnumber": 7}
_EITHER = (False, True)
_MAX_TURN_CHARS = 4000
_REMINDER_WORDS = 20
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_text", "thinking", "thought", "analysis")
_NO_QUESTION = "it leaves out the user's message"
_USER = {"role": "user", "content": QUESTION}
_NUMBERED_IDS = tuple(f"functions.{name}:{n}" for n, name in enumerate(NAMES))  # Kimi's ids hold the name
_PLAIN_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A value."} for key in KEYS},
    "required": [],
}
_HARD_PARAMETERS = {
    "type": "object",
    "properties": {
        "a": {"$ref": "#/$defs/A"},
        "b": {"anyOf": [{"const": "hard_1"}, {"type": "array", "items": {"enum": ["hard_2"]}}]},
        "c": {"type": "integer", "enum": [7310], "default": 7310},
        "d": {"type": ["string", "null"], "pattern": "hard_6", "format": "hard_7", "maxLength": 7311},
        "e": {"type": "array", "items": {"type": "number", "exclusiveMaximum": 7312}, "maxItems": 7313},
    },
    "oneOf": [{"required": ["hard_3"]}],
    "$defs": {"A": {"type": "object", "properties": {"hard_4": {"type": "string", "description": "hard_5"}}}},
}
_HARD_WORDS = re.findall(r"hard_\d|731\d", json.dumps(_HARD_PARAMETERS))


@dataclass(frozen=True, slots=True)
class Form:
    """A template, with one of the ways in which templates want a conversation."""

    template: Template
    always_reasoning: bool  # as a field, even if it is empty
    parts: bool
    parameters: Json | None  # of the sample tools; None offers no tools
    ids: tuple[str, ...]
    arguments_as_text: bool
    example: Example | None = None  # for a template that writes no calls, which then go in the content
    reminder: str = ""  # instructions that Command R's template puts after the last message

    def render(self, *messages: Json, thinking: bool = True, answering: bool = False, **more: str) -> str:
        tools = [{"name": name, "description": "A tool.", "parameters": self.parameters} for name in NAMES]
        variables = {
            "messages": [with_parts(message, self.parts) for message in messages],
            "tools": [{"type": "function", "function": tool} for tool in tools] if self.parameters else None,
            "add_generation_prompt": answering,
        }
        return self.template.render(variables | more | {"enable_thinking": thinking, "thinking": thinking})

    def prompt(self, *messages: Json, answering: bool = True, **more: Any) -> str:
        """Empty if the template refuses these messages."""
        with suppress(Exception):
            return self.render(*messages, answering=answering, **more)
        return ""

    def prompt_offering(self, parameters: Json | None) -> str:
        return replace(self, parameters=parameters).prompt(_USER)

    def after_question(self, *messages: Json, thinking: bool = True, answering: bool = False) -> str:
        whole = self.render(_USER, *messages, thinking=thinking, answering=answering)
        _, question, rest = whole.rpartition(QUESTION)
        if not question:
            raise ValueError(_NO_QUESTION)
        return rest.replace(self.reminder, "")[:_MAX_TURN_CHARS]

    def exchange(self, calls: Sequence[Mapping[str, Any]]) -> list[Json]:
        """An assistant message that calls with these arguments, and then the results."""
        encode = json.dumps if self.arguments_as_text else dict
        made = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": encode(arguments)}}
            for id, name, arguments in zip(self.ids, NAMES, calls, strict=False)
        ]
        results = [
            {"role": "tool", "tool_call_id": id, "name": name, "content": samples.RESULT}
            for id, name, _ in zip(self.ids, NAMES, calls, strict=False)
        ]
        return [{"role": "assistant", "content": "", "tool_calls": made}, *results]

    def turn(self, sample: Sample) -> str:
        answer: Json = {"role": "assistant", "content": sample.text}
        following = {"role": "user", "content": samples.FOLLOW_UP}
        if sample.calls and self.example:
            answer["content"] += self.example.spell(sample.calls)
        elif sample.calls:
            calling, following, *_ = self.exchange(sample.calls)
            answer = calling | answer
        fields = dict.fromkeys(_REASONING_FIELDS, sample.reasoning)
        if not sample.reasoning:
            answer |= fields if self.always_reasoning else {}
            return self.after_question(answer, *[following] * sample.followed, thinking=sample.thinking)
        written = self.after_question(answer | fields)
        if sample.reasoning in written or not self.template.quotes("thinking"):
            return written
        as_parts = self.after_question(with_reasoning(answer, sample.reasoning, "part"))
        return written if "type" in as_parts else as_parts


@dataclass(frozen=True, slots=True)
class TemplateProbe:
    """All that trying a template showed. Which of its capabilities apply depends on the format."""

    form: Form
    rendered: Rendered
    hard_calls: tuple[str, str]  # prompts with one and with two past calls that have `HARD_ARGUMENTS`
    with_calls: TemplateCapabilities  # if the template writes past calls
    without_calls: TemplateCapabilities  # if they are written into the content for it


def probe_template(template: Template) -> TemplateProbe | str:
    """Returns a text that says why, if the template is of no use at all."""
    try:
        _ = template.compiled  # Jinja evaluates constant expressions here, so this too must be bounded
    except TemplateSyntaxError as error:
        return f"is not valid Jinja, at line {error.lineno}: {error}"
    errors: list[str] = []
    form, rendered = _render_samples(template, errors)
    if not rendered.prompts and not rendered.turns and _NO_QUESTION in errors:
        return f"leaves out the user's message. It begins {template.source[:60]!r}"
    one, two = (form.prompt(_USER, *form.exchange([HARD_ARGUMENTS] * count)) for count in (1, 2))
    return TemplateProbe(form, rendered, (one, two), _capabilities(form, True), _capabilities(form, False))


def _render_samples(template: Template, errors: list[str]) -> tuple[Form, Rendered]:
    parameters, ids = (samples.PARAMETERS, _PLAIN_PARAMETERS), (samples.IDS, _NUMBERED_IDS)
    forms = [Form(template, *choices) for choices in product(_EITHER, _EITHER, parameters, ids, _EITHER)]

    def attempt(form: Form, name: str | None = None, thinking: bool = True) -> str | None:
        try:
            return (
                form.turn(SAMPLES[name]) if name else form.after_question(thinking=thinking, answering=True)
            )
        except MemoryError:
            raise
        except Exception as error:  # templates raise anything, RecursionError included
            errors.append(str(error)[:200] or type(error).__name__)
            return None

    calls = [(form, attempt(form, "one string") or "") for form in forms]
    refusal = errors[0] if len(errors) == len(forms) else ""
    calls = [(form, written) for form, written in calls if NAMES[0] in written and KEYS[0] in written]
    # In the wrong form, arguments come out as JSON inside JSON, or as Python prints them.
    calls.sort(key=lambda call: ('\\"' in call[1], f"'{KEYS[0]}'" in call[1]))
    form = calls[0][0] if calls else next((form for form in forms if attempt(form) is not None), forms[0])
    with suppress(Exception):  # each sample below finds out for itself what the template raises
        form = replace(form, example=None if calls else Example.find(form.render(_USER)))
        rest = re.sub(r"^\s*<[^<>]+>", "", form.after_question())  # the first tag ends the user's message
        form = replace(form, reminder=rest if len(rest.split()) > _REMINDER_WORDS else "")
    wanted = [name for name, sample in SAMPLES.items() if calls or form.example or not sample.calls]
    turns = {name: turn for name in wanted if (turn := attempt(form, name)) is not None}
    prompts = [prompt for on in (True, False) if (prompt := attempt(form, thinking=on)) is not None]
    short_ids = calls and attempt(replace(form, ids=("call_0123456789ab",)), "one string") is None
    shape = "numbered" if form.ids == _NUMBERED_IDS else "alnum9" if short_ids else "random"
    return form, Rendered(prompts, turns, shape, refusal, by_example=bool(form.example))


def _capabilities(form: Form, writes_calls: bool) -> TemplateCapabilities:
    def said(role: str, text: str) -> Json:
        return {"role": role, "content": text}

    user, again = _USER, said("user", samples.FOLLOW_UP)
    system, rule, answer = (
        said("system", "A rule."),
        said("system", "A law."),
        said("assistant", "An answer."),
    )
    call, result = form.exchange([HARD_ARGUMENTS])
    if not writes_calls:
        call = said("assistant", VALUES[0])
    asking, silent = (form.prompt(user, answering=on).rpartition(QUESTION)[2].strip() for on in (True, False))
    header = asking.removeprefix(silent).strip() or asking  # some write it whether or not they are asked to
    after_result = form.prompt(user, call, result).rpartition(samples.RESULT)[2].strip()

    def shows(*messages: Json) -> bool:
        """Whether each message stands where it was said, and the model is left to speak."""
        words = [word for each in messages for word in (each["content"], VALUES[0] * ("tool_calls" in each))]
        prompt = form.prompt(*messages).strip()
        in_order = re.search("(?s)" + ".*?".join(re.escape(word) for word in words if word), prompt)
        return bool(in_order) and prompt.endswith(after_result if messages[-1] is result else header)

    reasoning_forms = (
        candidate
        for candidate in get_args(ReasoningForm)
        if candidate != "part" or form.template.quotes("thinking")
        if "Musing." in form.prompt(user, with_reasoning(call, "Musing.", candidate), result)
    )
    # A template that prints any role's name has no markup for results.
    shows_results = "tool" in form.template.source and shows(user, call, result)
    called = (call, result) if shows_results else (call, again)
    remark = (user, *called, call | {"content": "A remark."}, called[1])
    remark_lasts = "kept" if shows(*remark, answer, again) else "until_answered"
    hard = form.prompt_offering(_HARD_PARAMETERS)
    image = re.search("(?s)Before(.+)After", form.prompt(user | {"content": f"Before{IMAGE_MARK}After"}))
    return TemplateCapabilities(
        shows_tools="A tool." in form.prompt(user),
        needs_tools=not form.prompt_offering(None),
        shows_schemas=all(word in hard for word in _HARD_WORDS),
        shows_results=shows_results,
        takes_system=shows(system, user),
        many_system=shows(system, rule, user),
        late_system=shows(user, answer, system, again)
        and shows(system, user, answer, again, rule)
        and shows(user, *called, system),
        lasting_system=system["content"] in form.prompt(system, user, answer),
        opens_with_answer=shows(*(called if writes_calls else [call]), answer, user),
        answers_again=shows(user, answer)
        and form.prompt(user, answer) != form.prompt(user, answer, answering=False),
        empty_answers=shows(user, said("assistant", ""), again),
        any_role_next=shows(user, *called, said("user", "Well?")) or not shows(user, *called, answer, again),
        arguments=("string" if form.arguments_as_text else "object") if writes_calls else None,
        calls_without_tools=VALUES[0] in replace(form, parameters=None).prompt(user, *called)
        or not form.prompt_offering(None),
        text_beside_calls=remark_lasts if shows(*remark) else "lost",  # type: ignore[arg-type]
        reasoning=next(reasoning_forms, "reasoning"),
        efforts=_efforts(form),
        parts_only=form.parts,
        # One that prints the list of parts as it is knows nothing of images.
        image=image[1] if image and image[1].strip() and "type" not in image[1] else None,
    )


def _efforts(form: Form) -> tuple[str, ...]:
    """Those that the template names and takes. Empty if it has a meaning of its own for any other word."""
    if "reasoning_effort" not in form.template.source:
        return ()
    other = form.prompt(_USER, reasoning_effort="zqeffort")
    if "zqeffort" in other:  # it prints any word, and gpt-oss knows these three
        return tuple(
            word for word in EFFORTS if form.template.quotes(word) or word in ("low", "medium", "high")
        )
    prompts = {word: form.prompt(_USER, reasoning_effort=word, thinking=word not in OFF) for word in EFFORTS}
    named = tuple(word for word in EFFORTS if prompts[word] and form.template.quotes(word))
    return named if not other or other in map(prompts.get, named) else ()
