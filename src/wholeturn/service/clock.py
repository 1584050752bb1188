"""The service's one clock. It is the event loop's, which a simulation can replace."""

import asyncio


def loop_time() -> float:
    return asyncio.get_running_loop().time()
