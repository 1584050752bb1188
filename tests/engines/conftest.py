"""vLLM takes half a minute to start, so its tests share one, on the session's event loop."""

import shlex

import pytest
import pytest_asyncio

from tests.support import vllm
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.engines.vllm import Launch
from wholeturn.model.loading import load_model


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
    python.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    python.chmod(0o700)
    lora = "--enable-lora", "--lora-modules", f"pirate={glm_folder}"
    flags = *vllm.SCRIPTED_FLAGS, *lora, "--scheduling-policy", "priority"
    capped = "--override-generation-config", '{"max_new_tokens": 600}'
    return Launch((str(glm_folder), *flags, *capped), python=str(python))


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def glm_service(glm, glm_launch):
    """The GLM stand-in on the official vLLM: the scripted model, three drafts a step, async scheduling."""
    from wholeturn.engines.vllm.engine import VllmEngine
    from wholeturn.service import Service

    async with Service(glm, VllmEngine(glm_launch, glm.tokenizer, Limits()), ["glm"]) as service:
        yield service
