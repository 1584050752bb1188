"""Shortens a prompt, for a caller who has asked for that with `truncate_prompt_tokens`."""

from dataclasses import replace

from wholeturn.core.errors import RequestError
from wholeturn.core.request import Request
from wholeturn.planning.prompt import Prompt


def truncated(prompt: Prompt, request: Request, max_model_len: int) -> Prompt:
    if request.truncation is None:
        return prompt
    kept = request.truncation.tokens or max(max_model_len - (request.max_tokens or 1), 1)
    if prompt.length <= kept:
        return prompt
    if prompt.images:
        raise RequestError("A prompt that holds images cannot be truncated", "truncate_prompt_tokens")
    if request.truncation.side == "left":
        return replace(prompt, tokens=prompt.tokens[-kept:])
    return replace(prompt, tokens=prompt.tokens[:kept], start="text")  # the opening of the answer is gone
