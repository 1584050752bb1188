"""The job that scores a prompt. It runs before the turn's own, which then find the prompt in the cache."""

from wholeturn.core.job import Job, MaskRules
from wholeturn.core.request import Sampling
from wholeturn.planning.plan import Plan


def scoring_job(plan: Plan, nonce: str) -> Job:
    """Engines must write at least one token. That token is not used."""
    return Job(
        f"{nonce}-prompt-0",
        plan.prompt.tokens,
        (),
        1,
        MaskRules(plan.model.end_ids),
        Sampling(temperature=0.0),
        plan.adapter,
        plan.request.engine_fields,
        prompt_logprobs=plan.request.extras.prompt_logprobs,
    )
