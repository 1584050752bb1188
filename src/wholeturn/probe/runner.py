"""Runs probes one at a time, so that a failure belongs to one request."""

import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Literal

from wholeturn.probe import checks
from wholeturn.probe.catalog import Probe
from wholeturn.probe.client import ProbeFailure, Server

Verdict = Literal["pass", "fail", "refused", "untested"]


@dataclass(frozen=True, slots=True)
class ProbeResult:
    """How a server did on one probe."""

    probe: Probe
    verdict: Verdict
    detail: str = ""
    seconds: float = 0.0

    @property
    def faulty(self) -> bool:
        return self.verdict in ("fail", "refused")


async def run_probes(server: Server, probes: Iterable[Probe]) -> AsyncIterator[ProbeResult]:
    """Yield a result for each probe. Once the server stops answering, nothing more is sent to it."""
    culprit = None
    for probe in probes:
        if culprit:
            yield ProbeResult(probe, "untested", f"the server stopped answering after {culprit}")
            continue
        result = await _run(server, probe)
        if probe.risky or result.verdict == "fail":
            try:
                await checks.valid(server, checks.PLAIN)
            except ProbeFailure as failure:
                culprit = probe.name
                detail = "; ".join(filter(None, (result.detail, f"then a plain request failed: {failure}")))
                result = ProbeResult(probe, "fail", detail, result.seconds)
        yield result


async def _run(server: Server, probe: Probe) -> ProbeResult:
    started = time.monotonic()
    verdict: Verdict
    try:
        await probe.check(server, probe.request)
        verdict, detail = "pass", ""
    except checks.Untested as why:
        verdict, detail = "untested", str(why)
    except checks.Refused as why:
        verdict, detail = "refused", str(why)
    except ProbeFailure as why:
        verdict, detail = "fail", str(why)
    return ProbeResult(probe, verdict, detail, time.monotonic() - started)
