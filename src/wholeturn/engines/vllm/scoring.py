"""Has vLLM score a prompt, which it does only in a whole response."""

from typing import Any

import msgspec

from wholeturn.core.job import Job, Step, TokenScore
from wholeturn.core.tenancy import in_tenant_thread
from wholeturn.engines.http.connection import UNREADABLE, Connection, ServerError


async def score_prompt(http: Connection, job: Job, body: dict[str, Any], headers: dict[str, str]) -> Step:
    """`body` is the job as a streamed completion."""
    whole = body | {"stream": False, "stream_options": None, "prompt_logprobs": job.prompt_logprobs}
    answer = await http.fetch("/v1/completions", whole, headers=headers)
    try:
        return await in_tenant_thread(lambda: _step(answer, job))
    except UNREADABLE as error:
        raise ServerError(
            f"its scores of the prompt could not be read ({type(error).__name__})", 500
        ) from None


def _step(answer: bytes, job: Job) -> Step:
    choice, scores = msgspec.json.decode(answer)["choices"][0], []
    for token, entries in zip(job.prompt[1:], choice["prompt_logprobs"][1:], strict=True):
        ranked = sorted(
            ((int(other), each["logprob"]) for other, each in entries.items()), key=lambda pair: -pair[1]
        )
        own = entries[str(token)]
        scores.append(TokenScore(own["logprob"], tuple(ranked[: job.prompt_logprobs]), rank=own["rank"]))
    return Step(tuple(choice["token_ids"]), prompt_scores=tuple(scores))
