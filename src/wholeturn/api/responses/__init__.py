"""OpenAI's `/v1/responses`."""

from wholeturn.api.responses.memory import Memory
from wholeturn.api.responses.request import ResponsesBody, exchange

__all__ = ["Memory", "ResponsesBody", "exchange"]
