"""An LLM server and library whose structured output and tool calls can be relied on.

The names in `__all__`, and `wholeturn.ray.build_app`, are the public Python interface. Every other
module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wholeturn.core.errors import RequestError, SetupError, UnfinishedAnswer, ValueConflict, WholeturnError
from wholeturn.core.events import Closure

if TYPE_CHECKING:
    from wholeturn.library import LLM, Call, Quote, Result, Stream, load

__all__ = [
    "LLM",
    "Call",
    "Closure",
    "Quote",
    "RequestError",
    "Result",
    "SetupError",
    "Stream",
    "UnfinishedAnswer",
    "ValueConflict",
    "WholeturnError",
    "load",
]


def __getattr__(name: str) -> Any:
    """The library loads on first use, since engine and worker processes import this package too."""
    if name in __all__:
        return getattr(import_module("wholeturn.library"), name)
    raise AttributeError(f"module 'wholeturn' has no attribute {name!r}")
