"""The server's core with no server: Python types in, Python values out."""

from wholeturn.library.llm import LLM, Stream, load
from wholeturn.library.question import Quote
from wholeturn.library.result import Call, Result

__all__ = ["LLM", "Call", "Quote", "Result", "Stream", "load"]
