import sys
from pathlib import Path

import pytest

from tests.agents.stage import MODULES, Actor, Stage
from tests.support.models import stand_in_folder
from tests.support.scripted import scripted_service
from tests.support.server import serving
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import load_model


@pytest.fixture(scope="session")
def agents_model(tmp_path_factory):
    if not MODULES.is_dir() or sys.platform != "linux":
        pytest.skip("run scripts/test-agents, on Linux")
    template = (Path(__file__).parents[1] / "support/glm_like.jinja").read_text(encoding="utf-8")
    return load_model(ModelSource(str(stand_in_folder(tmp_path_factory.mktemp("model"), "glm47", template))))


@pytest.fixture
def stage(agents_model, tmp_path):
    actor = Actor(agents_model)
    service = scripted_service(model=agents_model, engine=actor, keep_alive_s=0.5)
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    with serving(service) as url:
        yield Stage(url, service, actor, tmp_path / "home", tmp_path / "work")
