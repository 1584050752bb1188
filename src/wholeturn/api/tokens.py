"""The bodies of vLLM's `/tokenize` and `/detokenize`."""

from wholeturn.core.request import RawPrompt, Request
from wholeturn.protocol import chat
from wholeturn.protocol.body import Json, Many, WireModel, checked, refusal
from wholeturn.protocol.generation import TokenId


class TokenizeBody(WireModel):
    """Give `prompt`, or `messages` with any other fields of a chat completion."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(WireModel):
    """The token ids to turn into text."""

    model: str | None = None
    tokens: Many[TokenId]


def decode(body: Json, request_id: str) -> tuple[Request, bool]:
    """The request whose prompt is to be tokenised, and whether to spell its tokens."""
    fields = checked(TokenizeBody, body)
    if (fields.prompt is None) == (body.get("messages") is None):
        raise refusal("prompt", "give either prompt or messages")
    if fields.prompt is None:
        return chat.decode(body, request_id), fields.return_token_strs
    prompt = RawPrompt(fields.prompt, fields.add_special_tokens)
    return Request(request_id, prompt, fields.model or None), fields.return_token_strs
