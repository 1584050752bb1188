"""Which conversations a chat template takes."""

from dataclasses import dataclass, replace
from typing import Literal

ReasoningForm = Literal["reasoning", "thinking", "part"]


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """What a template shows faithfully: whole, in order, and with the model left to speak.

    For each thing that it does not, a pass mends the conversation.
    """

    shows_tools: bool = True
    needs_tools: bool = False  # as a list, even if it is empty
    shows_schemas: bool = True  # whole, whatever they hold
    shows_results: bool = True
    takes_system: bool = True
    many_system: bool = True  # in a row
    late_system: bool = True
    lasting_system: bool = True  # it is shown when the last message is not the user's
    opens_with_answer: bool = True  # the first message may be the assistant's
    answers_again: bool = True  # it starts a new answer after an assistant message
    empty_answers: bool = True
    loose_messages: bool = True  # any message may be empty, or follow one of its own role
    any_role_next: bool = True  # a user message may follow a result
    arguments: Literal["object", "string"] | None = "string"  # None: we write past calls into the content
    writes_other_calls: bool = False  # it does write calls, but not as the format would
    calls_without_tools: bool = True  # it writes past calls even if no tool is offered
    many_calls: bool = True  # in one message
    text_beside_calls: Literal["kept", "until_answered", "lost"] = "kept"
    reasoning: ReasoningForm = "reasoning"
    efforts: tuple[str, ...] = ()  # the reasoning efforts that it takes, least first; empty: any will do
    parts_only: bool = False  # content must be a list of parts, even if it is only text
    image: str | None = None  # what it writes for one

    def fallbacks(self) -> list["TemplateCapabilities"]:
        """Ever fewer capabilities, to try in turn if the template refuses a conversation after all."""
        merged = replace(
            self, loose_messages=False, late_system=False, opens_with_answer=False, answers_again=False
        )
        taking_turns = replace(merged, any_role_next=False)
        calls_as_text = replace(taking_turns, arguments=None, shows_results=False)
        return [merged, taking_turns, calls_as_text, replace(calls_as_text, shows_tools=False)]
