"""What becomes of a picture that the model will not get."""

from collections.abc import Callable
from dataclasses import replace

from wholeturn.core.errors import RequestError
from wholeturn.core.request import PICTURE_MARK, Chat, Picture

_NOTE = "[An image was here, but it cannot be shown.]"


def with_pictures(chat: Chat, prepare: Callable[[Picture], Picture], warnings: list[str]) -> Chat:
    """`chat` with each picture passed through `prepare`, which may refuse it with a `RequestError`.

    A refusal stands if the user has just attached the picture. Any other picture is history, which the
    caller cannot mend and will send again, so a note takes its place.
    """
    if not any(message.pictures for message in chat.messages):
        return chat
    messages, answered = list(chat.messages), _last_answer(chat)
    for at, message in enumerate(messages):
        if not message.pictures:
            continue
        first, *stretches = message.content.split(PICTURE_MARK)
        texts, kept = [first], []
        for picture, after in zip(message.pictures, stretches, strict=True):
            try:
                kept.append(prepare(picture))
                texts.append(PICTURE_MARK + after)
            except RequestError as error:
                if message.role == "user" and at > answered:
                    raise
                warnings.append(f"{error.message} A note took its place.")
                texts.append("\n" * bool(texts[-1]) + _NOTE + ("\n" + after if after else ""))
        messages[at] = replace(message, content="".join(texts), pictures=tuple(kept))
    return replace(chat, messages=tuple(messages))


def just_attached(chat: Chat) -> list[Picture]:
    unanswered = chat.messages[_last_answer(chat) + 1 :]
    return [picture for message in unanswered if message.role == "user" for picture in message.pictures]


def _last_answer(chat: Chat) -> int:
    """A final assistant message may be the start of the answer, so it does not make the question history."""
    return max((at for at, each in enumerate(chat.messages[:-1]) if each.role == "assistant"), default=-1)


def unseen(picture: Picture) -> Picture:
    raise RequestError(
        f"{picture.param}: this model reads text only, so it cannot take an image.", picture.param
    )
