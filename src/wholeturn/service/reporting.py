"""What the operator learns of a request that has ended: a line in the log, and a span."""

import logging

from wholeturn.core.events import Failed, Finished
from wholeturn.service.choice import Submission

logger = logging.getLogger(__name__)


def report_ending(submission: Submission, now: float) -> None:
    finished = [ending for ending in submission.endings if isinstance(ending, Finished)]
    errors = [ending.error for ending in submission.endings if isinstance(ending, Failed)]
    reasons = [error.code for error in errors] + [ending.reason for ending in finished]
    closures = [ending.closure.cause for ending in finished if ending.closure]
    first_token_s = (
        None if submission.first_token is None else round(submission.first_token - submission.arrived, 3)
    )
    measured = {
        "ending": ",".join(dict.fromkeys(reasons)),
        "closure": ",".join(dict.fromkeys(closures)) or None,
        "choices": len(submission.endings),
        "prompt_tokens": submission.reply.prompt_tokens,
        "cached_tokens": max((ending.cached_tokens for ending in finished), default=0),
        "completion_tokens": sum(ending.completion_tokens for ending in submission.endings),
        "moves": submission.moves,
        "prepare_s": round(submission.prepared - submission.arrived, 3),
        "first_token_s": first_token_s,
        "total_s": round(now - submission.arrived, 3),
    }
    fields = {name: value for name, value in measured.items() if value is not None}
    # A 4xx may quote what the model wrote, and answers are never logged.
    faults = [error for error in errors if error.status >= 500]
    level, cause = (logging.WARNING, f" ({faults[0]})") if faults else (logging.INFO, "")
    logger.log(level, "Request ended%s", cause, extra={"fields": fields})
    standard = {
        "gen_ai.request.id": submission.plan.request.id,
        "gen_ai.request.model": submission.reply.model,
        "gen_ai.response.finish_reasons": reasons,
        "gen_ai.usage.input_tokens": fields["prompt_tokens"],
        "gen_ai.usage.output_tokens": fields["completion_tokens"],
    }
    ours = {f"wholeturn.{name}": value for name, value in fields.items()}
    submission.span.end(standard | ours, errors[0].code if errors else None)
