"""The prompt of a turn's jobs: the caller's own, or one that also says why a value did not fit."""

import json
from dataclasses import replace

from wholeturn.core.request import Message, Request, ToolCall
from wholeturn.formats.calls import ParsedCall
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt
from wholeturn.schema.track.misfits import Misfit
from wholeturn.turn.transcript import Transcript
from wholeturn.values.rules import rule_of

_CALL_ID = "refused00"  # nine letters and digits, as Mistral demands
_MAX_ATTEMPT_CHARS = 4000
_AGAIN = (
    "{fault} Write it again, with the same value in the form that the schema asks for. "
    "Do not change a true value to make it fit."
)
_MARKUP = (
    "The value for {name} holds {tag}, which looks like the markup of a tool call. Make the call again. "
    "Keep that text only if it belongs in the value."
)
_REFUSED = "{fault} The call was not made. Tell the user what cannot be done, and why."


class Prompts:
    """Keeps the latest complaint in the prompt, for as long as the context has room for it."""

    def __init__(self, plan: Plan) -> None:
        self.wanted: Request | None = None  # to be rendered
        self.added_tokens = 0
        self._plan = plan
        self._latest = plan.prompt

    def tell(self, messages: tuple[Message, ...]) -> None:
        if messages:
            chat = self._plan.chat
            self.wanted = replace(self._plan.request, prompt=replace(chat, messages=chat.messages + messages))

    def take(self, prompt: Prompt | None) -> None:
        """The turn's tokens can follow only a prompt that leaves the model at the same place in a turn."""
        own, self.wanted = self._plan.prompt, None
        if prompt and prompt.start == own.start and prompt.length < self._plan.max_model_len:
            self._latest = prompt
            self.added_tokens += max(prompt.length - own.length, 0)

    def after(self, generated_tokens: int) -> Prompt:
        has_room = self._latest.length + generated_tokens < self._plan.max_model_len
        return self._latest if has_room else self._plan.prompt


def complaint(transcript: Transcript, misfit: Misfit, *, is_last: bool = False) -> tuple[Message, ...]:
    """The model's attempt and the validator's answer, as a client that tries again would send them."""
    meant = json.dumps(misfit.meant, ensure_ascii=False)
    before = transcript.value_part.slice(0, misfit.start)
    name = misfit.pointer.removeprefix("/")
    attempt = before + meant + misfit.closers
    if len(before) > _MAX_ATTEMPT_CHARS:  # the model sees all of it again, as the start of its answer
        attempt = f"{{{json.dumps(name, ensure_ascii=False)}: {meant}}}"
    fault = f"The value {meant}{f' for {name}' if name else ''} is not valid: it {rule_of(misfit)}."
    told = (_REFUSED if is_last else _AGAIN).format(fault=fault)
    if not transcript.parser.calls:
        return Message("assistant", attempt), Message("user", told)
    return _failed_call(transcript.parser.calls[-1].name, attempt, told)


def question_about_markup(call: ParsedCall, name: str, tag: str) -> tuple[Message, ...]:
    """The attempt is left out, since in a template its markup would read as a call's own."""
    return _failed_call(call.name, "{}", _MARKUP.format(name=name, tag=tag))


def _failed_call(tool: str, arguments: str, error: str) -> tuple[Message, ...]:
    result = Message("tool", f"Error: {error}", call_id=_CALL_ID, name=tool)
    return Message("assistant", calls=(ToolCall(_CALL_ID, tool, arguments),)), result
