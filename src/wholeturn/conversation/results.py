"""Pairs each past call with its result, however the client ordered or named them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from wholeturn.core.request import Message, ToolCall

_NO_RESULT = "[No result was given for this call.]"


def joined(messages: Sequence[Message], gap: str = "\n\n") -> Message:
    """The first message, with all that the others hold."""
    return replace(
        messages[0],
        content=gap.join(each.content for each in messages if each.content),
        reasoning=gap.join(each.reasoning for each in messages if each.reasoning),
        calls=tuple(call for each in messages for call in each.calls),
        images=tuple(image for each in messages for image in each.images),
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
            slot.result = joined([slot.result, message]) if slot.result else message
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
