"""Images on vLLM. /v1/completions takes none, so a job that has any goes to the route for split serving.

vLLM would fetch any URL, so it gets only data URLs. It caches an image by its `uuid`, which is our digest,
and so tenants share none.
"""

import base64
from typing import Any

from wholeturn.core.errors import RequestError
from wholeturn.core.job import ImageFile, Job, TokenScore
from wholeturn.engines.http.connection import UNREADABLE, Connection, ServerError

ROUTE = "/inference/v1/generate"


def data_url(image: ImageFile) -> str:
    kind = "png" if image.data.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(image.data).decode()}"


async def expand(http: Connection, image: ImageFile) -> tuple[int, ...]:
    """Has vLLM render a message that holds only the image. Its encoder does not run for that."""
    part = {"type": "image_url", "image_url": {"url": data_url(image)}, "uuid": image.digest.hex()}
    message = {"role": "user", "content": [part]}
    body = {"messages": [message], "max_tokens": 1, "mm_payload": "none"}  # or the tensors would come too
    try:
        rendered = await http.json("/v1/chat/completions/render", body)
        (place,) = rendered["features"]["mm_placeholders"]["image"]
        return tuple(rendered["token_ids"][place["offset"] :][: place["length"]])
    except ServerError as error:
        if error.status not in (403, 404):
            raise
    except UNREADABLE:
        pass
    raise RequestError("images need vLLM 0.35 or later, started with --enable-scale-out")


async def uses_mistral_common(http: Connection) -> bool:
    """vLLM then wants images already expanded. A model may ship both tokenizers, and it chooses by itself.

    mistral-common never reads a control token from text.
    """
    return bool((await http.json("/tokenize", {"prompt": "[IMG]", "add_special_tokens": False}))["count"] > 1)


def unexpanded(job: Job) -> tuple[int, ...]:
    """The prompt as the template wrote it. vLLM expands each placeholder, and would do so a second time."""
    tokens, read = list[int](), 0
    for image in job.images:
        tokens += (*job.prompt[read : image.start], image.placeholder)
        read = image.end
    return (*tokens, *job.prompt[read:])


def score(entry: dict[str, Any], alternatives: int | None) -> TokenScore:
    ranked = sorted(entry.get("top_logprobs") or (), key=lambda other: -other["logprob"])[:alternatives]
    return TokenScore(entry["logprob"], tuple((other["token_id"], other["logprob"]) for other in ranked))
