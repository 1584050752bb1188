"""Whether a model takes images, and which token holds an image's place in its prompt."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from wholeturn.core.errors import RequestError
from wholeturn.core.request import IMAGE_MARK, Chat, ImageInput, Message
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.model.prompts import MistralPrompts, TemplatePrompts

_ENCODER_KEYS = ("vision_config", "vision_encoder")  # in transformers' layout, and in Mistral's
_TOKEN_KEYS = ("image_token_id", "image_token_index", "media_placeholder_token_id")


def find_placeholder(
    config: Mapping[str, Any], prompts: TemplatePrompts | MistralPrompts | None, vocabulary: Vocabulary
) -> int | None:
    """The control token that an image adds to a prompt. None if the model reads only text."""
    if prompts is None or not any(config.get(key) for key in _ENCODER_KEYS):
        return None
    asking = Message("user", "Look.")
    showing = Message("user", f"Look.{IMAGE_MARK}", images=(ImageInput(b""),))
    try:
        with_image, without = (Counter(prompts.render(Chat((each,))).tokens) for each in (showing, asking))
    except RequestError:
        return None
    added = with_image - without
    marks = [token for token, count in added.items() if count == 1 and token in vocabulary.control_ids]
    if len(marks) > 1:  # the others stand around it
        marks = [token for token in marks if token in map(config.get, _TOKEN_KEYS)]
    return marks[0] if marks else None
