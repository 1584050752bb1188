"""The embedded engine: transformers weights under our own scheduler, in a supervised child process.

engine.py     the parent's side: starts, watches and restarts the child
worker.py     the child's side: loads the model and turns the loop
scheduler.py  who runs in each step; does no I/O
eyes.py       encodes images beside it, and keeps the results
models/       the networks, and the only code that imports torch
"""

from wholeturn.engines.local.engine import LocalEngine
from wholeturn.engines.local.options import LocalOptions

__all__ = ["LocalEngine", "LocalOptions"]
