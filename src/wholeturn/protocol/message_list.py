"""A conversation in any of the three chat formats, gathered into messages."""

from collections.abc import Iterable
from dataclasses import replace

from pydantic import Field

from wholeturn.conversation.images import unanswered_at
from wholeturn.core.errors import RequestError
from wholeturn.core.request import Message, ToolCall
from wholeturn.protocol.body import Json, WireModel, checked
from wholeturn.protocol.content import MessageBuilder, ResultParts, Role
from wholeturn.protocol.tools import Arguments, CallId


class ToolUse(WireModel):
    """Anthropic's block for an earlier call."""

    id: CallId = ""
    name: str = ""
    input: Arguments = "{}"


class ToolResult(WireModel):
    """Anthropic's block for a call's result."""

    tool_use_id: CallId = ""
    content: ResultParts = Field(default_factory=list)
    is_error: bool = False


class MessageList:
    """Messages from a flat list of items, where one assistant turn is several items in a row."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.turn = self.content("assistant")
        self.places: list[Json] = []  # for each message, where it stands in the request
        self._place: Json = {}
        self._turn_place: Json = {}
        self._messages: list[Message] = []
        self._refusals: dict[int, RequestError] = {}  # by message

    def enter(self, place: int | str) -> None:
        """What is added next comes from the message of this index in the request, or from this field."""
        self._place = {"message": place}
        if not self.turn:
            self._turn_place = self._place

    def content(self, role: Role) -> MessageBuilder:
        return MessageBuilder(role, self.warnings, [])

    def read(self, role: Role, parts: Iterable[Json], param: str) -> MessageBuilder:
        """Take the calls and results among the parts, and return the rest, which the caller adds.

        These are Anthropic's blocks, which some clients send on chat too. An assistant's parts join `turn`.
        """
        said, results = self.content(role), 0
        for at, part in enumerate(parts):
            place = f"{param}[{at}]"
            match part.get("type"):
                case "tool_use" if role != "tool":
                    use = checked(ToolUse, part, place)
                    self.turn.calls.append(ToolCall(use.id, use.name, use.input))
                case "tool_result":
                    given = checked(ToolResult, part, place)
                    result = (
                        self.content("tool")
                        .read(given.content, f"{place}.content")
                        .message(given.tool_use_id)
                    )
                    # Chat templates have no flag for a failed call.
                    self.add(
                        replace(result, content="Error: " + result.content) if given.is_error else result
                    )
                    self.places[-1] = self._place | {"part": at}
                    results += 1
                case kind if not is_hosted(kind):
                    (self.turn if role == "assistant" else said).read_part(part, place)
        if results:  # an agent sends what a tool has read beside its result, and its session must go on
            said.refusals.clear()
        return self.turn if role == "assistant" else said

    def add(self, message: Message) -> None:
        self._end_turn()
        self._messages.append(message)
        self.places.append(self._place)

    def add_content(self, said: MessageBuilder, call_id: str | None = None, name: str | None = None) -> None:
        if said is self.turn:
            self.turn = self.content("assistant")
        self.add(said.message(call_id, name))
        if said.refusals:
            self._refusals[len(self._messages) - 1] = said.refusals[0]

    def messages(self) -> list[Message]:
        self._end_turn()
        if refused := self._refusals.get(unanswered_at(self._messages)):
            raise refused
        return self._messages

    def _end_turn(self) -> None:
        if self.turn:
            self._messages.append(self.turn.message())
            self.places.append(self._turn_place)
            self.turn = self.content("assistant")


def is_hosted(kind: object) -> bool:
    return isinstance(kind, str) and kind.endswith(("_tool_use", "_tool_result"))
