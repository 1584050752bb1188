"""Every way a request can fail. The type says whose fault it is.

A refusal that would repeat is a 4xx, because SDKs retry 5xx.
"""

import json
from typing import Any, ClassVar, Self


class WholeturnError(Exception):
    """A typed failure. `param` names the request field at fault, where there is one."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message

    @property
    def details(self) -> dict[str, Any]:
        """Further fields of the error's JSON."""
        return {}


class RequestError(WholeturnError):
    """The request cannot be served as written."""

    status = 400
    code = "invalid_request"


class ContextExceeded(RequestError):
    """The prompt leaves no room for the answer. Agents compact their history on this code and these words."""

    code = "context_length_exceeded"

    @classmethod
    def of(cls, prompt_tokens: int, context_tokens: int, param: str, needs_tokens: int = 1) -> Self:
        needs = f", of which the answer needs at least {needs_tokens}" if needs_tokens > 1 else ""
        return cls(
            f"The prompt is too long: {prompt_tokens} tokens > {max(context_tokens - needs_tokens, 0)} "
            f"maximum. This model's maximum context length is {context_tokens} tokens{needs}: "
            "shorten the prompt",
            param,
        )


class Unauthorized(RequestError):
    """The API key is missing or wrong."""

    status = 401
    code = "invalid_api_key"


class UnknownModel(RequestError):
    """The request names a model that is not served."""

    status = 404
    code = "model_not_found"


class BodyTooLarge(RequestError):
    """The request is over a limit on its size."""

    status = 413
    code = "body_too_large"


class TooSlow(RequestError):
    """A mask or a validation for this request's constraint ran past its time limit."""

    status = 422
    code = "too_complex"


class CrashesEngine(RequestError):
    """The request has been shown to kill engines."""

    code = "crashes_engine"

    @classmethod
    def of(cls, subject: str) -> Self:
        return cls(
            f"{subject} has crashed the engine again at the same token, and is refused (--max-crashes)"
        )


class Cancelled(WholeturnError):
    """The caller left before the end."""

    status = 499
    code = "cancelled"


class Overloaded(WholeturnError):
    """The queue is full, or the request waited in it past its deadline."""

    status = 429
    code = "overloaded"


class GenerationFault(WholeturnError):
    """The engine is alive but could not extend this turn: an illegal token, a NaN, an empty mask."""

    code = "generation_fault"


class NoValidOutput(WholeturnError):
    """The model's output is invalid, and no valid completion of it was found."""

    status = 422
    code = "no_valid_output"


class UnfinishedAnswer(NoValidOutput):
    """The answer was cut, so it lacks some of what the model had to say. Only the library raises this."""

    code = "answer_cut"


class FilledAnswer(UnfinishedAnswer):
    """The answer was cut, and holds values that we made up so that it would be valid."""

    code = "answer_filled"


class ValueConflict(WholeturnError):
    """The model meant a value that the schema cannot hold, and we did not put another in its place."""

    status = 422
    code = "value_conflict"

    def __init__(self, pointer: str, meant: Any, rule: str) -> None:
        shown = json.dumps(meant, ensure_ascii=False)
        super().__init__(
            f"The model meant {shown} for {pointer or 'the answer'}, but the schema says that it {rule}. "
            'Widen the schema, or set on_conflict to "force" to get some valid value instead'
        )
        self.args = (pointer, meant, rule)  # from which a copy is made
        self.pointer = pointer
        self.meant = meant
        self.rule = rule

    @property
    def details(self) -> dict[str, Any]:
        return {"pointer": self.pointer, "meant": self.meant, "rule": self.rule}


class EngineUnavailable(WholeturnError):
    """The engine died, is restarting, or the server is shutting down."""

    status = 503
    code = "engine_unavailable"


class EngineStalled(WholeturnError):
    """The engine sent nothing for `stall_timeout_s`."""

    status = 504
    code = "engine_stalled"


class SetupError(Exception):
    """The model, flags or files given at start-up cannot be used. The message says what to change."""
