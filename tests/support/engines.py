"""Driving an engine as the runner does, and reading its metrics."""

import asyncio
import re
from contextlib import aclosing, suppress
from dataclasses import replace

from wholeturn.engines import Preempted


async def resumed(engine, job):
    """The steps of a job, and of those that take it up wherever one ends early."""
    while True:
        tokens = ()
        with suppress(Preempted):
            async with aclosing(engine.generate(job)) as steps:
                async for step in steps:
                    tokens += step.tokens
                    yield step
            if not tokens or tokens[-1] in job.rules.end_ids or len(tokens) >= job.max_new_tokens:
                return
        rules = replace(job.rules, banned=()) if tokens else job.rules
        left = job.max_new_tokens - len(tokens)
        job = replace(job, generated=job.generated + tokens, max_new_tokens=left, rules=rules)


def total(page, name):
    return sum(map(float, re.findall(rf"(?m)^(?:{name})(?:\{{.*}})? (\S+)$", page)))


async def until_holding(engine, jobs):
    """Wait until the engine says that it has so many jobs. Returns the share of its KV cache in use."""
    async with asyncio.timeout(120):
        while True:
            page = await engine.metrics()
            if (
                total(
                    page,
                    "vllm:num_requests_(?:running|waiting)|llamacpp:requests_processing|sglang:num_running_reqs",
                )
                == jobs
            ):
                return total(page, "vllm:kv_cache_usage_perc")
            await asyncio.sleep(0.02)
