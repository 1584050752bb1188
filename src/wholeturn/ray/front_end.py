"""The deployment that serves HTTP, and holds the turns."""

import asyncio
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve

from wholeturn.api import create_app
from wholeturn.assembly import service_for
from wholeturn.assembly.flags import Options
from wholeturn.assembly.groups import AppFlags
from wholeturn.assembly.settings import read_settings
from wholeturn.core import logs
from wholeturn.core.http import HttpOptions
from wholeturn.model.loading import load_model
from wholeturn.ray.coordinator import SharedHub, SharedQuarantine, ask_store
from wholeturn.ray.replica import Replicas
from wholeturn.service.admission import Admission
from wholeturn.service.shared_state import SharedState


class FrontEnd:
    """A whole service, whose engine is the `replicas`, or else the upstreams that the options name."""

    async def __init__(  # type: ignore[misc]  # Ray awaits it
        self, options: Options, app: AppFlags, http: HttpOptions, coordinator: Any, replicas: Any, count: int
    ) -> None:
        logs.configure(app.log_level, app.log_format)
        self._http = http
        self._store = None if http.store.store == "off" else partial(ask_store, coordinator)
        settings = read_settings(options)
        state = SharedState(
            Admission(settings.limits),
            SharedQuarantine(coordinator, settings.limits),
            SharedHub(coordinator),
            front_end=serve.get_replica_context().replica_tag,
        )
        engine = Replicas(replicas, coordinator, count) if replicas else None
        self._service = await asyncio.to_thread(
            lambda: service_for(settings, load_model(settings.source), engine, state)
        )
        await self._service.start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._http, self._store)

    async def __del__(self) -> None:
        if service := getattr(self, "_service", None):
            await service.stop()
