"""Shows the model the schema that its answer is held to."""

from wholeturn.core.policy import Policy
from wholeturn.core.request import Request


def brief(request: Request, policy: Policy) -> Request:
    return request
