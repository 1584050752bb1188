"""Mends the order of a conversation, so that a template neither refuses it nor misreads it.

Clients send a history again at each turn, so one refusal would end the session. No repair drops
text, and one that may change the meaning adds a warning.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from wholeturn.core.request import Message, ToolCall

_NO_RESULT = "[No result was given for this call.]"
_EMPTY = "[Empty.]"
GO_ON = Message("user", "Continue.")
_NO_ANSWER = Message("assistant", "[No answer was given.]")


def joined(first: Message, second: Message) -> Message:
    return replace(
        first,
        content="\n\n".join(filter(None, (first.content, second.content))),
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))),
        calls=first.calls + second.calls,
        images=first.images + second.images,
    )


@dataclass(slots=True)
class _Slot:
    """A past call, and the place for its result."""

    call: ToolCall
    turn: int
    result: Message | None = None


@dataclass(slots=True)
class _Calls:
    by_turn: defaultdict[int, list[_Slot]] = field(default_factory=lambda: defaultdict(list))
    by_id: dict[str, deque[_Slot]] = field(default_factory=dict)  # some clients give several calls one id

    def add(self, turn: int, calls: Iterable[ToolCall]) -> None:
        self.by_turn[turn] = [_Slot(call, turn) for call in calls]
        self.by_id.update((slot.call.id, deque()) for slot in self.by_turn[turn])
        for slot in self.by_turn[turn]:
            self.by_id[slot.call.id].append(slot)

    def named_by(self, result: Message) -> _Slot | None:
        if not (result.call_id and (slots := self.by_id.get(result.call_id))):
            return None
        return slots.popleft() if len(slots) > 1 else slots[0]


def with_results_in_place(
    messages: Sequence[Message], new_id: Callable[[str, str], str], answering: bool, warnings: list[str]
) -> list[Message]:
    """Each call is followed by one result, in the order of the calls: most templates pair by position.

    `new_id` turns an id and a name into an id that the template takes. Unless the model is `answering`
    next, the last message's calls may stay open.
    """
    calls, unmatched, turn = _Calls(), defaultdict(list), -1
    for at, message in enumerate(messages):
        if message.role != "tool":
            turn = at
            if message.calls:
                calls.add(at, message.calls)
        elif slot := calls.named_by(message):
            if slot.turn != turn:
                warnings.append(
                    f"The result of the call {slot.call.id[:64]!r} came late, and was moved up to it."
                )
            slot.result = joined(slot.result, message) if slot.result else message
        else:
            unmatched[turn].append(message)

    placed = _strays(unmatched[-1], warnings)
    for at, message in enumerate(messages):
        if message.role == "tool":
            continue
        slots = calls.by_turn.get(at, [])
        strays = _pair_by_position(unmatched.get(at, []), slots, warnings)
        seen: set[str] = set()
        for slot in slots:
            given, name = slot.call.id, slot.call.name or "unknown"
            slot.call = ToolCall(new_id("" if given in seen else given, name), name, slot.call.arguments)
            seen.add(given)
        placed.append(replace(message, calls=tuple(slot.call for slot in slots)) if slots else message)
        if answering or at < len(messages) - 1:
            placed += (_result(slot, warnings) for slot in slots)
        placed += _strays(strays, warnings)
    return placed


def _pair_by_position(results: list[Message], slots: list[_Slot], warnings: list[str]) -> list[Message]:
    """Pair results that have no id, or that all have foreign ones. Return the rest."""
    renamed = len(results) == len(slots) and not any(slot.result for slot in slots)
    open_slots, strays = [slot for slot in slots if slot.result is None], []
    for result in results:
        fitting = (slot for slot in open_slots if renamed or not (result.call_id and slot.call.id))
        if slot := next((slot for slot in fitting if result.name in (None, "", slot.call.name)), None):
            slot.result = result
            open_slots.remove(slot)
            if result.call_id and slot.call.id:
                warnings.append(
                    f"No call has the id {result.call_id[:64]!r}, so its result was paired by position."
                )
        else:
            strays.append(result)
    return strays


def _result(slot: _Slot, warnings: list[str]) -> Message:
    if slot.result is None:
        warnings.append(f"A call of {slot.call.name[:64]!r} has no result, so the model is told that.")
    return replace(slot.result or Message("tool", _NO_RESULT), call_id=slot.call.id, name=slot.call.name)


def _strays(results: Sequence[Message], warnings: list[str]) -> list[Message]:
    if results:
        warnings.append("A result belongs to no call, so it is shown as a user message.")
    return [
        Message(
            "user",
            f"[The result of an earlier call of {each.name or 'a tool'}:]\n{each.content}",
            images=each.images,
        )
        for each in results
    ]


def with_system_first(messages: Iterable[Message], warnings: list[str]) -> Iterator[Message]:
    begun = False
    for message in messages:
        if message.role == "system" and begun:
            warnings.append(
                "This model takes system messages only at the start, so a later one is shown as the user's."
            )
            yield replace(message, role="user")
        else:
            yield message
        begun = begun or message.role != "system"


def merged(messages: Iterable[Message], may_join: Callable[[Message, Message], bool]) -> list[Message]:
    """Neighbours of one role become one message, where `may_join` allows."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1].role == message.role != "tool" and may_join(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_all_joined(run) for run in runs]


def _all_joined(run: Sequence[Message]) -> Message:
    half = len(run) // 2
    return joined(_all_joined(run[:half]), _all_joined(run[half:])) if half else run[0]


def without_empty_messages(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.content.strip() or message.calls:
            yield message
        elif message.role in ("user", "tool"):
            yield replace(message, content=_EMPTY)


def opened_by_user(messages: list[Message], warnings: list[str]) -> list[Message]:
    first = next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))
    if first < len(messages) and messages[first].role == "user":
        return messages
    warnings.append(f"This model needs a user message first, so {GO_ON.content!r} was put in.")
    return [*messages[:first], GO_ON, *messages[first:]]


def closed_by_user(messages: list[Message], warnings: list[str]) -> list[Message]:
    if not messages or messages[-1].role != "assistant":
        return messages
    warnings.append(f"This model cannot answer its own message, so {GO_ON.content!r} was added.")
    return [*messages, GO_ON]


def taking_turns(messages: Iterable[Message], warnings: list[str]) -> Iterator[Message]:
    previous = None
    for message in messages:
        between = {("tool", "user"): _NO_ANSWER, ("assistant", "assistant"): GO_ON}
        if filler := between.get((previous or "", message.role)):
            warnings.append(f"This model needs the roles to take turns, so {filler.content!r} was put in.")
            yield filler
        yield message
        previous = message.role


def with_text_before_calls(messages: Sequence[Message], until: int) -> Iterator[Message]:
    """Text beside calls becomes a message of its own, among the first `until` messages."""
    for at, message in enumerate(messages):
        if at < until and message.calls and message.content.strip():
            yield replace(message, calls=())
            yield Message("assistant", calls=message.calls)
        else:
            yield message


def one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Split a message of several calls, and put each result after its own call."""
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        if len(message.calls) < 2:
            yield message
            continue
        for number, call in enumerate(message.calls):
            yield replace(message if number == 0 else Message("assistant"), calls=(call,))
            if rest:
                yield rest.popleft()
