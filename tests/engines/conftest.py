"""vLLM takes half a minute to start, so its tests share one, on the session's event loop."""

import shlex
from dataclasses import replace

import pytest
import pytest_asyncio

from tests.support import vllm
from tests.support.models import compiler_for
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.engines.remote import RemoteEngine
from wholeturn.engines.vllm import VllmLaunch
from wholeturn.model.loading import load_model
from wholeturn.service import Service


@pytest.fixture(scope="session")
def glm_folder(tmp_path_factory):
    return vllm.glm_folder(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="session")
def glm(glm_folder):
    return load_model(ModelSource(str(glm_folder)))


@pytest.fixture(scope="session")
def glm_launch(glm_folder, tmp_path_factory):
    if vllm.needs_vllm.args[0]:
        pytest.skip(vllm.needs_vllm.kwargs["reason"])
    python = tmp_path_factory.mktemp("rig") / "python"
    words = ["env", *(f"{name}={value}" for name, value in vllm.SCRIPTED.items()), vllm.PYTHON]
    # The vLLM that has the hook also has the routes for operators.
    routes = 'case "$*" in *launcher*) export VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 VLLM_SERVER_DEV_MODE=1; esac'
    python.write_text(f'#!/bin/sh\n{routes}\nexec {shlex.join(words)} "$@"\n')
    python.chmod(0o700)
    lora = "--enable-lora", "--lora-modules", f"pirate={glm_folder}"
    flags = *vllm.SCRIPTED_FLAGS, *lora, "--scheduling-policy", "priority"
    capped = "--override-generation-config", '{"max_new_tokens": 600}'
    return VllmLaunch((str(glm_folder), *flags, *capped), python=str(python))


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def glm_service(glm, glm_launch):
    """The GLM stand-in on the official vLLM: the scripted model, three drafts a step, async scheduling."""
    async with _service(glm, glm_launch) as service:
        yield service


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def glm_service_without_hook(glm, glm_launch):
    async with _service(glm, replace(glm_launch, hook=False)) as service:
        yield service


def _service(model, launch):
    return Service(model, RemoteEngine(launch, model.tokenizer, compiler_for(model), Limits()), ["glm"])
