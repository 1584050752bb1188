"""What each source of drafts gains, for one client of the embedded engine.

    python -m benchmarks.speed.drafts [FOLDER]

With FOLDER, which holds bfcl.jsonl.gz, it runs granite's calls. Otherwise it runs SmolLM2's records. The real
model answers once, and each of its steps is timed. Drafts never change an answer, so the other runs replay
the answers through the real scheduler, and price their steps by a fit to those times.
"""

import argparse
import gzip
import json
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.speed.workloads import RECORD_SCHEMA, extraction
from tests.engines.local.fakes import AtOnce
from tests.support.models import SMOLLM2, compiler_for
from tests.support.turns import plan_for
from wholeturn.core.limits import Limits
from wholeturn.core.request import Message, Tool
from wholeturn.core.source import ModelSource
from wholeturn.engines.local import LocalOptions
from wholeturn.engines.local.drafts import Drafter
from wholeturn.engines.local.models.load import load_network
from wholeturn.engines.local.ngrams import NgramProposer
from wholeturn.engines.local.scheduler import Scheduler, Threads
from wholeturn.model.loading import load_model
from wholeturn.planning.prompt import render_prompt
from wholeturn.turn.turn import Turn

GRANITE = "ibm-granite/granite-4.0-350m"
SOURCES = {
    "the schema's keys": (Drafter, "_from_keys"),
    "the text so far": (Drafter, "_from_text"),
    "punctuation": (NgramProposer, "likeliest"),
}


class Steps:
    """Counts the work of each step. With `answers`, it replays those in place of the network."""

    paged = True

    def __init__(self, network, width, answers=None):
        self.block_tokens, self.block_count = network.block_tokens, network.block_count
        self.work, self.seconds = [], []
        self._network, self._width, self._answers = network, width, answers

    def release(self, owner):
        pass

    def forward(self, spans):
        (span,), started_s = spans, time.process_time()
        logits = (
            [[self._replayed(span, each) for each in span.readouts]]
            if self._answers
            else self._network.forward(spans)
        )
        tokens, whole = len(span.tokens), sum(each.ids is None for each in span.readouts)
        # A step waits for memory or for arithmetic, whichever is slower.
        self.work.append((1, tokens, max(tokens - 12, 0), tokens * span.start, bool(whole), whole))
        self.seconds.append(time.process_time() - started_s)
        return logits

    def _replayed(self, span, readout):
        logits, tokens = np.zeros(self._width, np.float32), self._answers[span.owner]
        logits[tokens[span.start + readout.offset + 1 :][:1]] = 50
        return logits if readout.ids is None else logits[readout.ids]


def jobs_for(model, folder, count):
    if folder:
        with gzip.open(folder / "bfcl.jsonl.gz") as lines:
            tasks = [json.loads(line) for line in islice(lines, count)]
    else:
        tasks = [{"messages": extraction(seed)[0], "schema": RECORD_SCHEMA} for seed in range(count)]
    for task in tasks:
        tools = tuple(Tool(**tool["function"]) for tool in task.get("tools", ()))
        plan = plan_for(model, task.get("schema"), tools=tools, max_tokens=256)
        messages = tuple(Message(each["role"], each["content"]) for each in task["messages"])
        request = replace(plan.request, prompt=replace(plan.chat, messages=messages))
        plan = replace(plan, request=request, prompt=render_prompt(request, model))
        job = Turn(plan, compiler_for(model), Limits(), 0, "").next_job()
        yield replace(job, sampling=replace(job.sampling, temperature=0.0))


def answer(steps, model, jobs):
    scheduler = Scheduler(
        steps, compiler_for(model), Threads(AtOnce(), time.monotonic), LocalOptions(), Limits(), 4096
    )
    answers = [list(job.prompt) for job in jobs]
    for key, job in enumerate(jobs):
        scheduler.add(key, job)
        while scheduler.jobs:
            answers[key] += [
                token for update in scheduler.step() if update.step for token in update.step.tokens
            ]
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--count", type=int, default=30)
    args = parser.parse_args()
    source = ModelSource(GRANITE if args.folder else SMOLLM2)
    model, (network, _, _) = load_model(source), load_network(source, LocalOptions(max_model_len=4096))
    jobs, real = list(jobs_for(model, args.folder, args.count)), Steps(network, model.vocabulary.size)
    answers = answer(real, model, jobs)
    prices = np.linalg.lstsq(np.array(real.work, float), real.seconds)[0]
    with_all_s, tokens = sum(real.seconds), sum(map(len, answers)) - sum(len(job.prompt) for job in jobs)
    print(f"{tokens} tokens in {len(real.work)} steps, {with_all_s:.1f} s")
    for name, sources in {
        **{name: [each] for name, each in SOURCES.items()},
        "any": SOURCES.values(),
    }.items():
        with ExitStack() as stack:
            for owner, method in sources:
                stack.enter_context(patch.object(owner, method, lambda *_: None))
            replayed = Steps(network, model.vocabulary.size, answers)
            assert answer(replayed, model, jobs) == answers
        print(
            f"without {name}: {len(replayed.work)} steps, {sum(replayed.work @ prices) / with_all_s - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
