"""OpenAI's `/v1/responses`."""

from wholeturn.api.responses.request import ResponsesBody, decode
from wholeturn.api.responses.scoped_store import ScopedStore

__all__ = ["ResponsesBody", "ScopedStore", "decode"]
