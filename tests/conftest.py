import os
import signal
from pathlib import Path

import pytest

from tests.support.models import SMOLLM2, smollm2
from tests.support.server import serving
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.service import Service

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a file or a running engine go to one worker, so that nothing starts twice."""
    for item in items:
        group = item.path.stem
        if "real_service" in item.fixturenames:
            group = "smollm2"
        elif {"glm_service", "glm_service_without_hook", "bench"} & set(item.fixturenames):
            group = "glm"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data beside the checkout. Tests that need it skip without it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is not here")
    return folder


@pytest.fixture(scope="session")
def real_service():
    from wholeturn.engines.local import LocalEngine, LocalOptions

    model, limits = smollm2(), Limits()
    engine = LocalEngine(ModelSource(SMOLLM2), model.vocabulary, LocalOptions(max_model_len=4096), limits)
    return Service(model, engine, [SMOLLM2], limits)


@pytest.fixture(scope="session")
def server_url(real_service):
    """SmolLM2-135M on the embedded engine, behind the real server."""
    with serving(real_service) as url:
        yield url
