"""The embedded engine: transformers weights under our own scheduler, in a supervised child process.

engine.py         the parent's side: starts the child, and calls it
worker.py         the child's side: loads the model and runs the loop
scheduler.py      who runs in each step; does no I/O
encoder_cache.py  encodes images beside it, and keeps the results
models/           the networks, and the only code that imports torch
"""

from wholeturn.engines.local.engine import LocalEngine
from wholeturn.engines.local.options import LocalOptions

__all__ = ["LocalEngine", "LocalOptions"]
