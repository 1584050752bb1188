"""From a model's name and options to a service. The command, the library and Ray's replicas share it.

flags.py       a command line, a config file or keywords -> one mapping of options
vllm_flags.py  what becomes of each of `vllm serve`'s flags; llama_flags.py has llama-server's
groups.py      our own flags; values.py takes them out of that mapping
settings.py    that mapping -> checked values
choosing.py    the engine that they ask for, and its own flags
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from wholeturn.assembly.flags import from_keywords
from wholeturn.assembly.settings import Settings, read_settings
from wholeturn.core.link import Caller
from wholeturn.engines import Engine, EngineSource
from wholeturn.engines.http import SharedUpstream
from wholeturn.engines.http.discovery import Discovery
from wholeturn.engines.llama import LlamaLaunch
from wholeturn.engines.local import LocalEngine, LocalOptions
from wholeturn.engines.threads import Offload
from wholeturn.engines.vllm import VllmLaunch
from wholeturn.grammar.guide import Compiler
from wholeturn.model.gguf import gguf_file
from wholeturn.model.loading import Model, load_model
from wholeturn.service import Service
from wholeturn.service.fork_server import ForkServer
from wholeturn.service.shared_engine import SharedEngine
from wholeturn.service.shared_state import SharedState
from wholeturn.service.workers import WorkerPool

__all__ = ["assemble", "assemble_early", "build_service", "engine_for", "service_for"]


def build_service(model: str, **options: Any) -> Service:
    """A service that has not started. Options are `wholeturn serve`'s flags, less those about HTTP.

    >>> build_service("HuggingFaceTB/SmolLM2-135M-Instruct", engine="local", max_model_len=4096)
    """
    return assemble(read_settings(from_keywords({**options, "model": model})))


def assemble(settings: Settings) -> Service:
    """Reads the model's small files, and may download them. Weights load when the service starts."""
    return service_for(settings, load_model(settings.source))


async def assemble_early(settings: Settings, offload: Offload) -> Service:
    """As `assemble`, but the child processes begin to load now, so the service must be started or stopped."""
    if not isinstance(settings.engine, LocalOptions):
        service: Service = await offload(lambda: assemble(settings))
        return service
    engine = LocalEngine(settings.source, lambda: model.vocabulary, settings.engine, settings.limits)
    fork_server = ForkServer(lambda: model, settings.limits)
    try:
        await engine.preload()
        fork_server.preload()
        model: Model = await offload(lambda: load_model(settings.source))
        return service_for(settings, model, engine, workers=WorkerPool(model, settings.limits, fork_server))
    except BaseException:
        await engine.stop()
        await fork_server.stop()
        raise


def service_for(
    settings: Settings,
    model: Model,
    engine: Engine | EngineSource | None = None,
    state: SharedState | None = None,
    compiler: Compiler | None = None,
    workers: WorkerPool | None = None,
) -> Service:
    """The service for a loaded model. By default it has the engine that the settings ask for."""
    if engine is None:
        engine, compiler = engine_for(settings, model)
    return Service(
        model,
        engine,
        settings.names,
        settings.limits,
        settings.on_limit,
        policy=settings.policy,
        media=settings.media,
        state=state,
        compiler=compiler,
        workers=workers,
        traces_endpoint=settings.traces_endpoint,
    )


def engine_for(
    settings: Settings, model: Model, supervisor: Caller | None = None
) -> tuple[Engine | EngineSource, Compiler | None]:
    """The engine, and its compiler if it checks tokens in this process: a grammar is then compiled once.

    With a `supervisor`, an engine that we start is the supervisor's.
    """
    target, source, limits = settings.engine, settings.source, settings.limits
    if supervisor and isinstance(target, LocalOptions | LlamaLaunch):
        return SharedEngine(supervisor), None
    if isinstance(target, LocalOptions):
        return LocalEngine(source, model.vocabulary, target, limits), None
    from wholeturn.engines.remote import RemoteEngine  # only these engines need aiohttp

    compiler = Compiler(model.vocabulary, limits.grammar_cache_entries)
    remote = partial(RemoteEngine, tokenizer=model.tokenizer, compiler=compiler, limits=limits)
    if isinstance(target, tuple):
        discovery = Discovery(target)

        async def upstreams() -> dict[str, Callable[[], Engine]]:
            found = await discovery.servers()
            return {name: partial(remote, each, name=f"The engine at {name}") for name, each in found.items()}

        return upstreams, compiler
    if supervisor:
        return remote(supervisor.proxy(SharedUpstream)), compiler  # type: ignore[type-abstract]
    if isinstance(target, VllmLaunch) and model.image_placeholder is None:
        target = replace(target, images=False)
    if isinstance(target, LlamaLaunch):
        target = replace(target, file=str(gguf_file(source.model, source.revision, source.download_dir)))
    return remote(target), compiler
