"""Pages of Prometheus metrics, added up over front ends and told apart by engine."""

import asyncio
import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from wholeturn.service.clock import loop_time

BEAT_S = 1.0
_GONE_AFTER_S = 5.0
_SAMPLE = re.compile(r"([\w:]+)(?:\{(.*)\})? (\S+)")


@dataclass(slots=True)
class _Family:
    comments: dict[str, str] = field(default_factory=dict)  # its HELP and TYPE lines
    samples: dict[str, float] = field(default_factory=dict)  # by name and labels


class MetricsPage:
    """Prometheus' text format, which wants all samples of a family in one place."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}

    def add(self, text: str, label: str = "", but: Iterable[str] = ()) -> "MetricsPage":
        """Equal samples are added up. Each gets `label`, and the families named in `but` are left out."""
        family, unwanted = _Family(), set(but)
        for line in text.splitlines():
            if line.startswith(("# HELP ", "# TYPE ")):
                _, kind, name, *_ = line.split(" ", 3)
                left_out = name in unwanted or name.endswith("_created")
                family = _Family() if left_out else self._families.setdefault(name, _Family())
                family.comments[kind] = line
            elif sample := _SAMPLE.match(line):
                labels = ",".join(filter(None, (sample[2], label)))
                key = f"{sample[1]}{{{labels}}}" if labels else sample[1]
                family.samples[key] = family.samples.get(key, 0.0) + float(sample[3])
        return self

    @property
    def names(self) -> list[str]:
        return list(self._families)

    def total(self, name: str) -> float | None:
        return sum(self._families[name].samples.values()) if name in self._families else None

    def __str__(self) -> str:
        return "".join(
            f"{line}\n"
            for family in self._families.values()
            for line in (*family.comments.values(), *(f"{k} {v!r}" for k, v in family.samples.items()))
        )


class Load(NamedTuple):
    """Counts of choices, by where they are."""

    preparing: int = 0
    queued: int = 0  # with us, or waiting for an engine
    starting: int = 0  # in an engine, which has not yet given them a step
    running: int = 0


class Report(NamedTuple):
    """One process's metrics. Its counts outlive it, and its load does not."""

    counts: str
    load: Load


class MetricsHub:
    """Gathers the reports of several front ends."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[Report, float]] = {}
        self._wanted = asyncio.Event()
        self._reported = asyncio.Condition()

    async def beat(self, name: str, report: Report) -> None:
        """Returns when the next report is wanted: after `BEAT_S`, or sooner if someone is reading."""
        self._reports[name], wanted = (report, loop_time()), self._wanted
        async with self._reported:
            self._reported.notify_all()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wanted.wait(), BEAT_S)

    def retire(self, name: str) -> None:
        if name in self._reports:
            self._reports[name] = self._reports[name][0], float("-inf")

    async def gather(self) -> Report:
        asked, wanted, self._wanted = loop_time(), self._wanted, asyncio.Event()
        wanted.set()

        def all_fresh() -> bool:
            return not any(asked - _GONE_AFTER_S < at < asked for _, at in self._reports.values())

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BEAT_S), self._reported:
                await self._reported.wait_for(all_fresh)
        page = MetricsPage()
        for report, _ in self._reports.values():
            page.add(report.counts)
        loads = [report.load for report, at in self._reports.values() if at > asked - _GONE_AFTER_S]
        return Report(str(page), Load(*map(sum, zip(*loads, strict=True))))
