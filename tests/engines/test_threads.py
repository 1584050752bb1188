import threading
import time

import pytest

from wholeturn.core.errors import Overloaded, TooSlow
from wholeturn.engines.threads import in_thread


async def test_a_pause_longer_than_the_limit_is_waited_out():
    assert await in_thread(lambda: time.sleep(0.5) or "done", 0.2, "It") == "done"


@pytest.mark.parametrize(("spins", "error"), [(True, TooSlow), (False, Overloaded)])
async def test_only_work_that_had_the_time_is_the_callers_fault(spins, error):
    released = threading.Event()

    def work():
        while not released.wait(0 if spins else None):
            pass

    try:
        with pytest.raises(error):
            await in_thread(work, 0.1, "It")
    finally:
        released.set()
