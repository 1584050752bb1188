"""The list of passes that put a conversation's messages in an order that its template takes.

Clients send a history again at each turn, so one refusal would end the session. No pass drops
text, and one that may change the meaning adds a warning.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from wholeturn.conversation.capabilities import TemplateCapabilities
from wholeturn.conversation.results import joined
from wholeturn.core.request import IMAGE_MARK, ImageInput, Message

Messages = Sequence[Message]
Pass = Callable[[Messages], Iterable[Message]]

_EMPTY = "[Empty.]"
_GO_ON = Message("user", "Continue.")
_NO_ANSWER = Message("assistant", "[No answer was given.]")


def mended(messages: Messages, can: TemplateCapabilities, warnings: list[str]) -> Messages:
    """`messages` have each result right after its call, as `with_results_in_place` leaves them."""
    keeps_text = can.arguments is None or can.text_beside_calls == "kept"
    # Each pass, in order, with the capability that makes it needless.
    passes: list[tuple[bool, Pass]] = [
        (False, partial(_images_from_user, in_results=bool(can.image))),
        (can.loose_messages, _without_empty_messages),
        (can.empty_answers, _without_empty_answers),
        (can.late_system, _system_first),
        (can.many_calls, _one_call_each),
        (can.shows_results, _results_as_user_text),
        (can.answers_again, _closed_by_user),
        (can.takes_system, _system_as_user),
        (can.lasting_system, _system_as_user_unless_user_is_last),
        (can.opens_with_answer, _opened_by_user),
        (can.many_system, partial(_merged, roles=["system"])),
        (can.loose_messages, partial(_merged, roles=["system", "user", "assistant"])),
        (keeps_text, partial(_text_before_calls, everywhere=can.text_beside_calls == "lost")),
        (can.any_role_next, _taking_turns),
    ]
    for needless, mend in passes:
        if not needless and (changed := list(mend(messages))) != list(messages):
            messages = changed
            warnings += filter(None, [_WARNINGS.get(mend)])
    return messages


def _images_from_user(messages: Messages, in_results: bool) -> Iterator[Message]:
    """An image that its own message cannot hold follows in a user message, once no result is due."""
    moved: list[ImageInput] = []
    for message in (*messages, None):
        if moved and not (message and message.role == "tool"):
            yield Message("user", "[The images from above:]" + IMAGE_MARK * len(moved), images=tuple(moved))
            moved.clear()
        if message is None:
            return
        if message.images and message.role != "user" and not (message.role == "tool" and in_results):
            moved += message.images
            yield replace(message, content=message.content.replace(IMAGE_MARK, "[image]"), images=())
        else:
            yield message


def _without_empty_messages(messages: Messages) -> Iterator[Message]:
    for message in messages:
        if message.content.strip() or message.calls:
            yield message
        elif message.role in ("user", "tool"):
            yield replace(message, content=_EMPTY)


def _without_empty_answers(messages: Messages) -> Messages:
    return [each for each in messages if each.role != "assistant" or each.content or each.calls]


def _system_first(messages: Messages) -> Messages:
    first = _first_spoken(messages)
    return [*messages[:first], *_system_as_user(messages[first:])]


def _system_as_user(messages: Messages) -> Messages:
    return [replace(each, role="user") if each.role == "system" else each for each in messages]


def _system_as_user_unless_user_is_last(messages: Messages) -> Messages:
    return messages if messages and messages[-1].role == "user" else _system_as_user(messages)


def _one_call_each(messages: Messages) -> Iterator[Message]:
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


def _results_as_user_text(messages: Messages) -> Messages:
    """Results share one user message with what follows them, since some templates want roles to alternate."""
    shown: list[Message] = []
    after_result = False
    for message in messages:
        is_result = message.role == "tool"
        if is_result:
            text = f"<tool_response>\n{message.content}\n</tool_response>"
            message = Message("user", text, images=message.images)
        shown.append(
            joined([shown.pop(), message], "\n") if after_result and message.role == "user" else message
        )
        after_result = is_result
    return shown


def _closed_by_user(messages: Messages) -> Messages:
    return [*messages, _GO_ON] if messages and messages[-1].role == "assistant" else messages


def _opened_by_user(messages: Messages) -> Messages:
    first = _first_spoken(messages)
    if first < len(messages) and messages[first].role == "user":
        return messages
    return [*messages[:first], _GO_ON, *messages[first:]]


def _merged(messages: Messages, roles: Sequence[str]) -> Iterator[Message]:
    """Neighbours that have the same one of `roles` become one message."""
    for role, run in groupby(messages, key=lambda message: message.role):
        neighbours = list(run)
        yield from [joined(neighbours)] if role in roles else neighbours


def _text_before_calls(messages: Messages, everywhere: bool) -> Iterator[Message]:
    """Text beside calls becomes a message of its own: everywhere, or only before the last answer."""
    answers = [at for at, each in enumerate(messages) if each.role == "assistant" and not each.calls]
    until = len(messages) if everywhere else max(answers, default=0)
    for at, message in enumerate(messages):
        if at < until and message.calls and message.content.strip():
            yield replace(message, calls=())
            yield Message("assistant", calls=message.calls)
        else:
            yield message


def _taking_turns(messages: Messages) -> Iterator[Message]:
    fillers = {("tool", "user"): _NO_ANSWER, ("assistant", "assistant"): _GO_ON}
    previous = ""
    for message in messages:
        if filler := fillers.get((previous, message.role)):
            yield filler
        yield message
        previous = message.role


def _first_spoken(messages: Messages) -> int:
    """The place of the first message that is not a system message."""
    return next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))


_WARNINGS: dict[Pass, str] = {
    _system_first: "This model takes system messages only at the start, so a later one is the user's.",
    _closed_by_user: f"This model cannot answer its own message, so {_GO_ON.content!r} was added.",
    _opened_by_user: f"This model needs a user message first, so {_GO_ON.content!r} was put in.",
    _taking_turns: "This model needs the roles to take turns, so a short message was put in.",
}
