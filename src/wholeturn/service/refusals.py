"""Refusals that need the model or the engine, and do no work of their own."""

from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import RawPrompt, Request
from wholeturn.engines import EngineInfo
from wholeturn.planning.prompt import Prompt

_SCORING = "Scoring the prompt (prompt_logprobs, or echo with logprobs)"


def check_request(request: Request, vocabulary_size: int, engine: EngineInfo, limits: Limits) -> None:
    stopping = request.stopping
    if request.n > limits.max_choices:
        raise RequestError(f"n is {request.n}, over the limit of {limits.max_choices} (--max-choices)", "n")
    if len(stopping.strings) > limits.max_stop_strings:
        raise RequestError(f"stop has over {limits.max_stop_strings} strings (--max-stop-strings)", "stop")
    if any(len(string) > limits.max_stop_chars for string in stopping.strings):
        raise RequestError(
            f"A string in stop is over the limit of {limits.max_stop_chars} characters (--max-stop-chars)",
            "stop",
        )
    if len(stopping.bad_words) > limits.max_bad_words:
        raise RequestError(
            f"bad_words is over the limit of {limits.max_bad_words} words (--max-bad-words)", "bad_words"
        )
    for name in request.engine_fields:
        if name not in engine.fields:
            raise RequestError(f"{name} is not supported by this server's engine: leave it out", name)
    prompt = request.prompt.source if isinstance(request.prompt, RawPrompt) else ""
    check_token_ids("prompt", () if isinstance(prompt, str) else prompt, vocabulary_size)
    check_token_ids("logit_bias", tuple(request.sampling.logit_bias), vocabulary_size)
    check_token_ids("stop_token_ids", tuple(stopping.token_ids), vocabulary_size)
    check_token_ids("allowed_token_ids", stopping.allowed_token_ids or (), vocabulary_size)
    if engine.vet:
        engine.vet(request)


def check_prompt_logprobs(request: Request, prompt: Prompt, engine: EngineInfo, limits: Limits) -> None:
    if request.extras.prompt_logprobs is None:
        return
    if "prompt_logprobs" not in engine.fields or prompt.images:
        cause = "for a prompt with images" if prompt.images else "by this server's engine"
        raise RequestError(f"{_SCORING} is not supported {cause}", "prompt_logprobs")
    check_logprob_count(request, prompt.length, limits)


def check_logprob_count(request: Request, prompt_tokens: int, limits: Limits) -> None:
    if (alternatives := request.extras.prompt_logprobs) is None:
        return
    if (count := prompt_tokens * (alternatives + 1) * request.n) > limits.max_prompt_logprobs:
        limit = f"{limits.max_prompt_logprobs:,} (--max-prompt-logprobs)"
        raise RequestError(
            f"{_SCORING} would give {count:,} logprobs, over the limit of {limit}", "prompt_logprobs"
        )


def check_token_ids(param: str, tokens: tuple[int, ...], vocabulary_size: int) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary_size:
            raise RequestError(
                f"{param} holds token {token}, but ids run from 0 to {vocabulary_size - 1}", param
            )
