"""wholeturn on Ray Serve: `serve run wholeturn.ray:build_app model=MODEL replicas=2`.

Each replica is a whole server, a front end with its own engine. They share only stored responses.
"""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Any

from fastapi import FastAPI
from pydantic import Field
from ray import serve

from wholeturn.api import create_app
from wholeturn.api.store import ResponseStore
from wholeturn.assembly import assemble
from wholeturn.assembly.flags import Options, from_keywords, refuse_blank_guards
from wholeturn.assembly.settings import read_settings, take_app_flags, take_http_options
from wholeturn.assembly.values import count, take
from wholeturn.core import logs
from wholeturn.core.errors import EngineUnavailable, SetupError
from wholeturn.engines.vllm import VllmLaunch
from wholeturn.model.gguf import is_gguf

__all__ = ["build_app"]

_PARALLELISM = ("tensor", "pipeline", "prefill-context", "data")
_HEALTH_CHECK_PERIOD_S = 2.0
_STOP_S = 15.0  # for the engine to end, once requests have
# Ray's default is 5. The service has its own queue, and answers 429 when that is full.
_MAX_ONGOING_REQUESTS = 100_000


@dataclass(frozen=True, slots=True)
class _RayFlags:
    replicas: Annotated[int, Field(ge=1)] = 1
    num_gpus: Annotated[float, Field(ge=0)] | None = None


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """`args` holds `model`, `replicas`, and `wholeturn serve`'s flags. `num_gpus` sets a replica's GPUs.

    >>> serve.run(build_app({"model": "zai-org/GLM-5.2", "replicas": 2, "tensor_parallel_size": 8}))
    """
    refuse_blank_guards(args)
    options = from_keywords(args)
    keys = options.get("api-key", ())
    if not all(isinstance(key, str) for key in (keys if isinstance(keys, list | tuple) else [keys])):
        raise SetupError("put api_key in quotes: Ray has read it as a number, which may have changed it")
    flags = take(options, _RayFlags)
    if (
        options.get("engine", "auto") == "auto"
        and "upstream" not in options
        and not is_gguf(str(options.get("model", "")))
    ):
        # This may run on a head node, whose lack of a GPU says nothing about the replicas' nodes.
        options["engine"] = "vllm" if find_spec("vllm") else "local"
    if options.get("distributed-executor-backend") == "ray" or (count(options, "nnodes") or 1) > 1:
        raise SetupError(
            "a replica runs on the GPUs of one machine: remove distributed_executor_backend and nnodes, "
            "or run that vLLM separately and give its address as upstream"
        )
    checked = dict(options)
    http = take_http_options(checked, take_app_flags(checked))
    if keys := http.api_keys:
        options["api-key"] = keys  # VLLM_API_KEY may be set here and not on the replicas' nodes
    settings = read_settings(checked)
    needed = math.prod(count(options, f"{kind}-parallel-size") or 1 for kind in _PARALLELISM)
    gpus = needed if isinstance(settings.engine, VllmLaunch) else 0
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="wholeturn",
        num_replicas=flags.replicas,
        ray_actor_options={"num_gpus": gpus if flags.num_gpus is None else flags.num_gpus},
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        health_check_period_s=_HEALTH_CHECK_PERIOD_S,
        graceful_shutdown_timeout_s=settings.limits.drain_timeout_s + _STOP_S,
    )
    store_deployment = serve.deployment(
        ResponseStore, name="wholeturn-store", ray_actor_options={"num_cpus": 0}
    )
    store = None if http.store.store == "off" else store_deployment.bind(http.store)
    application: serve.Application = deployment.bind(options, store)
    return application


class _Replica:
    async def __init__(self, options: Options, store: Any) -> None:  # type: ignore[misc]  # Ray awaits it
        options = dict(options)
        app = take_app_flags(options)
        logs.configure(app.log_level)
        self._http = take_http_options(options, app)
        self._store = store and store.run.remote
        self._service = await asyncio.to_thread(assemble, read_settings(options))
        await self._service.start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._http, self._store)

    async def check_health(self) -> None:
        if not self._service.healthy:
            raise EngineUnavailable("The engine cannot generate")

    async def __del__(self) -> None:
        if service := getattr(self, "_service", None):
            await service.stop()
