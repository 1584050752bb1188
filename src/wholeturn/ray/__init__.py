"""wholeturn on Ray Serve: `serve run wholeturn.ray:build_app model=MODEL replicas=2`.

Front ends hold the turns, and replicas hold the engines, so a turn outlives any replica.

front_end.py    the deployment that Ray's proxy calls
replica.py      the deployment that runs an engine, and the `Engine` by which a front end calls it
coordinator.py  the one process that holds what front ends share
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import Field
from ray import serve

from wholeturn.assembly.flags import from_keywords, refuse_blank_guards
from wholeturn.assembly.settings import read_settings, take_app_flags, take_http_options
from wholeturn.assembly.values import count, take
from wholeturn.core.errors import SetupError
from wholeturn.engines.vllm import VllmLaunch
from wholeturn.model.gguf import is_gguf
from wholeturn.ray.coordinator import Coordinator
from wholeturn.ray.front_end import FrontEnd
from wholeturn.ray.replica import Replica

__all__ = ["build_app"]

_PARALLELISM = ("tensor", "pipeline", "prefill-context", "data")
_BY_SESSION = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_HEALTH_CHECK_PERIOD_S = 2.0
_STOP_S = 15.0  # for the processes to end, once requests have
# Ray's default is 5. We have queues of our own, which are fair, and Ray's autoscaler counts what is in them.
_MAX_ONGOING_REQUESTS = 100_000


@dataclass(frozen=True, slots=True)
class _RayFlags:
    replicas: Annotated[int, Field(ge=1)] = 1
    front_ends: Annotated[int, Field(ge=1)] | None = None
    num_gpus: Annotated[float, Field(ge=0)] | None = None
    num_cpus: Annotated[int, Field(ge=1)] | None = None


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """`args` holds `model`, `replicas`, `front_ends`, a replica's `num_gpus` and `num_cpus`, and our flags.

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
    app = take_app_flags(options)
    http = take_http_options(options, app)
    settings = read_settings(options, keyed=bool(http.api_keys))
    limits = settings.limits

    def deployment(kind: type, name: str, **more: Any) -> Any:
        quiet = {"enable_access_log": False}  # or each job and each poll would be a line
        return serve.deployment(
            kind, name=name, max_ongoing_requests=_MAX_ONGOING_REQUESTS, logging_config=quiet, **more
        )

    free = {"num_cpus": 0}
    coordinator = deployment(Coordinator, "wholeturn-store", ray_actor_options=free).bind(http.store, limits)
    if isinstance(settings.engine, tuple):  # upstreams: front ends are all that there is to run
        name, replicas = "wholeturn", None
    else:
        needed = math.prod(count(options, f"{kind}-parallel-size") or 1 for kind in _PARALLELISM)
        gpus = (
            (needed if isinstance(settings.engine, VllmLaunch) else 0)
            if flags.num_gpus is None
            else flags.num_gpus
        )
        resources = {"num_gpus": gpus, "num_cpus": flags.num_cpus or 1}
        name = "wholeturn-front-end"
        replicas = deployment(
            Replica,
            "wholeturn",
            num_replicas=flags.replicas,
            ray_actor_options=resources,
            request_router_config={"request_router_class": _BY_SESSION},
            health_check_period_s=_HEALTH_CHECK_PERIOD_S,
            graceful_shutdown_timeout_s=limits.drain_timeout_s + _STOP_S,
        ).bind(options, app, coordinator, flags.num_cpus, flags.replicas)
    front_ends = deployment(
        serve.ingress()(FrontEnd),
        name,
        num_replicas=flags.front_ends or flags.replicas,
        ray_actor_options=free | {"num_gpus": 0},
        # Ray gives no notice before it stops a replica, so it must wait for as long as a request may last.
        graceful_shutdown_timeout_s=limits.request_timeout_s + _STOP_S,
    )
    application: serve.Application = front_ends.bind(
        options, app, http, coordinator, replicas, flags.replicas
    )
    return application
