from contextlib import asynccontextmanager

import pytest

from tests.api.scripted import Served
from tests.support.models import smolvlm
from tests.support.scripted import InlineWorkers, Script, ScriptedEngine
from wholeturn.api import HttpOptions
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.service import Service


@pytest.fixture
def seeing():
    """The app around the real service, with SmolVLM's template and a scripted model."""

    @asynccontextmanager
    async def serve(media=None, model=None, context_tokens=8192, **limits):
        model, limits = model or smolvlm(), Limits(**limits)
        engine = ScriptedEngine(model, Script(), max_model_len=context_tokens)
        options = {"media": MediaOptions(**media or {}), "workers": InlineWorkers(model, limits)}
        async with (
            Service(model, engine, ["m"], limits, **options) as service,
            Served(service, HttpOptions()) as http,
        ):
            yield http

    return serve
