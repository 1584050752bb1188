"""From a model's name and options to a service. The command, the library and Ray's replicas share it.

flags.py       a command line, a config file or keywords -> one mapping of options
vllm_flags.py  what becomes of each of `vllm serve`'s flags
settings.py    that mapping -> checked values
"""

from typing import Any

from wholeturn.assembly.flags import from_keywords
from wholeturn.assembly.settings import Settings, read_settings
from wholeturn.engines import Engine
from wholeturn.engines.local import LocalEngine, LocalOptions
from wholeturn.model.loading import load_model
from wholeturn.service import Service

__all__ = ["assemble", "build_service"]


def build_service(model: str, **options: Any) -> Service:
    """A service that has not started. Options are `wholeturn serve`'s flags, less those about HTTP.

    >>> build_service("HuggingFaceTB/SmolLM2-135M-Instruct", engine="local", max_model_len=4096)
    """
    return assemble(read_settings(from_keywords({**options, "model": model})))


def assemble(settings: Settings) -> Service:
    """Reads the model's small files, and may download them. Weights load when the service starts."""
    model = load_model(settings.source)
    engine: Engine
    if isinstance(settings.engine, LocalOptions):
        engine = LocalEngine(settings.source, model.vocabulary, settings.engine, settings.limits)
    else:
        from wholeturn.engines.vllm.engine import VllmEngine  # only this engine needs aiohttp

        engine = VllmEngine(settings.engine, model.tokenizer, settings.limits)
    return Service(model, engine, settings.names, settings.limits, settings.on_limit, policy=settings.policy)
