"""What becomes of an image that the model will not get."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from wholeturn.core.errors import RequestError
from wholeturn.core.request import IMAGE_MARK, Chat, ImageInput, Message

_NOTE = "[An image was here, but it cannot be shown.]"


def with_images(chat: Chat, prepare: Callable[[ImageInput], ImageInput], warnings: list[str]) -> Chat:
    """`chat` with each image passed through `prepare`, which may refuse it with a `RequestError`.

    A refusal stands if the user has just attached the image. Any other image is history, which the
    caller cannot mend and will send again, so a note takes its place.
    """
    if not any(message.images for message in chat.messages):
        return chat
    messages, latest = list(chat.messages), unanswered_at(chat.messages)
    for at, message in enumerate(messages):
        if not message.images:
            continue
        first, *stretches = message.content.split(IMAGE_MARK)
        texts, kept = [first], []
        for image, after in zip(message.images, stretches, strict=True):
            try:
                kept.append(prepare(image))
                texts.append(IMAGE_MARK + after)
            except RequestError as error:
                if at == latest:
                    raise
                warnings.append(f"{error.message} A note took its place.")
                texts.append("\n" * bool(texts[-1]) + _NOTE + ("\n" + after if after else ""))
        messages[at] = replace(message, content="".join(texts), images=tuple(kept))
    return replace(chat, messages=tuple(messages))


def just_attached(chat: Chat) -> list[ImageInput]:
    return [] if (at := unanswered_at(chat.messages)) < 0 else list(chat.messages[at].images)


def unanswered_at(messages: Sequence[Message]) -> int:
    """The place of the user's last message, or -1 if that has been answered.

    Only the last counts: a client keeps a refused message, and sends it again before the user's next one.
    A final assistant message may be the start of the answer, so it does not make the question history.
    """
    for at in reversed(range(len(messages))):
        if messages[at].role == "user":
            return at
        if messages[at].role == "assistant" and at < len(messages) - 1:
            break
    return -1


def unseen(image: ImageInput) -> ImageInput:
    raise RequestError(f"{image.param}: this model reads text only, so it cannot take an image.", image.param)
