"""Prometheus metrics: vLLM's main names, so that its dashboards work, and ours beside them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from wholeturn.core.errors import CrashesEngine, EngineUnavailable, ValueConflict
from wholeturn.core.events import Failed, Finished
from wholeturn.service.exposition import Load, MetricsPage, Report
from wholeturn.service.pool import PoolMember
from wholeturn.turn.turn import Turn

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class Metrics:
    """One front end's counters and histograms."""

    def __init__(self, model_name: str) -> None:
        self._registry = CollectorRegistry()
        self._process = ProcessCollector(registry=CollectorRegistry())
        self._labels = {"model_name": model_name, "engine": "0"}

        self.prompt_tokens = self._add(Counter, "vllm:prompt_tokens", "Prompt tokens.")
        self.generation_tokens = self._add(
            Counter, "vllm:generation_tokens", "Tokens that the engine produced."
        )
        self.first_token = self._seconds(
            "vllm:time_to_first_token_seconds", "From arrival to the first token."
        )
        self.between_tokens = self._seconds(
            "vllm:inter_token_latency_seconds", "Between two steps of a choice, for each token."
        )
        self.queue_time = self._seconds(
            "vllm:request_queue_time_seconds", "Waiting for a place in the engine."
        )
        self.token_time = self._seconds(
            "vllm:request_time_per_output_token_seconds", "A choice's mean time for a token."
        )
        self.latency = self._seconds(
            "vllm:e2e_request_latency_seconds", "From arrival to the terminal event."
        )
        self.preparation = self._seconds("wholeturn:preparation_seconds", "Making a request's plan.")
        self.preparation_kills = self._add(
            Counter, "wholeturn:preparation_kills", "Workers lost to a request."
        )
        self.tools_prepared = self._add(
            Counter, "wholeturn:tools_prepared", "Tools that were not found ready."
        )
        self.repairs = self._add(
            Counter, "wholeturn:repairs", "Illegal tokens that came unmasked, and were replaced."
        )
        self.moves = self._add(Counter, "wholeturn:moves", "Turns that went on after losing an engine.")
        self._overruled_answers = self._add(
            Counter, "wholeturn:overruled_answers", "Choices with an overruled value."
        )
        self._overruled_values = self._add(
            Counter, "wholeturn:overruled_values", "Values that are not what the model first meant."
        )
        self._prompt_sizes = self._add(
            Histogram, "vllm:request_prompt_tokens", "Prompt sizes.", buckets=_TOKENS
        )
        self._sizes = self._add(Histogram, "vllm:request_generation_tokens", "Output sizes.", buckets=_TOKENS)
        self._illegal_tokens = self._add(
            Counter, "wholeturn:illegal_tokens", "Tokens that the grammar refused."
        )
        self._success = self._by("finished_reason", "vllm:request_success", "Choices ended.")
        self._endings = self._by(
            "cause", "wholeturn:endings", "Choices ended, by finish reason or error code."
        )
        self._closures = self._by("cause", "wholeturn:closures", "Choices in which we intervened.")
        self._corrections = self._by("action", "wholeturn:corrections", "Values that did not fit the schema.")
        self._withheld = self._by("reason", "wholeturn:withheld_calls", "Calls that were not delivered.")
        self._resumes = self._by("reason", "wholeturn:resumes", "Jobs begun in mid-turn.")
        for rare in (CrashesEngine, EngineUnavailable):  # or an alert would miss the first
            self._count(self._endings, rare.code, 0)
        self.http = Counter(
            "http_requests", "HTTP requests.", ["handler", "method", "status"], registry=self._registry
        )

    def count_ending(self, ending: Finished | Failed, prompt_tokens: int, turn: Turn | None) -> None:
        self._prompt_sizes.observe(prompt_tokens)
        self._sizes.observe(ending.completion_tokens)
        if isinstance(ending, Failed):
            self._count(self._success, "abort")
            self._count(self._endings, ending.error.code)
            if isinstance(ending.error, ValueConflict):
                self._count(self._corrections, "declined")
        else:
            self._count(self._success, "length" if ending.reason == "length" else "stop")
            self._count(self._endings, ending.reason)
            for correction in ending.corrections:
                self._count(self._corrections, correction.action)
            if ending.overruled:
                self._overruled_answers.inc()
                self._overruled_values.inc(len(ending.overruled))
            if ending.closure:
                self._count(self._closures, ending.closure.cause)
                for call in ending.closure.withheld:
                    self._count(self._withheld, call.reason)
        if turn is not None:
            self._illegal_tokens.inc(turn.illegal_tokens)
            for reason, count in list(turn.resumes.items()):
                self._count(self._resumes, reason, count)

    def counts(self) -> str:
        return generate_latest(self._registry).decode()

    def render(self, report: Report, members: Sequence[PoolMember], of_engines: Mapping[str, str]) -> str:
        """Ours, then those of the engines' that we do not measure ourselves: they see jobs, not requests."""
        labels = {name: f"upstream={json.dumps(name, ensure_ascii=False)}" for name in of_engines if name}
        theirs = MetricsPage()
        for name, text in of_engines.items():
            theirs.add(text, labels.get(name, ""))
        load = report.load
        # Of the choices that have no token yet, only the engine knows which are having their prompt read.
        # A fair engine has a further queue, which its count leaves out.
        waiting = theirs.total("vllm:num_requests_waiting")
        if waiting is not None and not any(member.info and member.info.fair for member in members):
            prefilling = max(load.starting - int(waiting), 0)
            load = load._replace(starting=load.starting - prefilling, running=load.running + prefilling)
        gauges = generate_latest(_Gauges(self._labels, load, members)) + generate_latest(self._process)
        ours = MetricsPage().add(gauges.decode()).add(report.counts)
        return str(ours.add(str(theirs), but=ours.names))

    def _add(self, kind: Any, name: str, meaning: str, **options: Any) -> Any:
        return kind(name, meaning, list(self._labels), registry=self._registry, **options).labels(
            **self._labels
        )

    def _seconds(self, name: str, meaning: str) -> Any:
        return self._add(Histogram, name, meaning, buckets=_SECONDS)

    def _by(self, label: str, name: str, meaning: str) -> Counter:
        return Counter(name, meaning, [*self._labels, label], registry=self._registry)

    def _count(self, counter: Counter, label: str, amount: int = 1) -> None:
        counter.labels(*self._labels.values(), label).inc(amount)


@dataclass(frozen=True, slots=True)
class _Gauges:
    """Metrics that are read at the moment of asking, and so are not added up over front ends."""

    labels: dict[str, str]
    load: Load
    members: Sequence[PoolMember]

    def collect(self) -> Iterator[Metric]:
        load = self.load
        for name, value, meaning in (
            ("vllm:num_requests_running", load.running, "Choices that an engine works on."),
            (
                "vllm:num_requests_waiting",
                sum(load) - load.running,
                "Choices that wait, here or in an engine.",
            ),
            ("wholeturn:requests_preparing", load.preparing, "Choices that wait for a worker, or have one."),
        ):
            family = GaugeMetricFamily(name, meaning)
            family.add_sample(name, self.labels, value)
            yield family
        healthy = GaugeMetricFamily("wholeturn:engine_healthy", "1 while the engine can generate.")
        restarts = CounterMetricFamily("wholeturn:engine_restarts", "Restarts of the engine.")
        for member in self.members:
            labels = self.labels | ({"upstream": member.name} if member.name else {})
            healthy.add_sample(healthy.name, labels, member.healthy)
            restarts.add_sample(f"{restarts.name}_total", labels, member.engine.status().restarts)
        yield from (healthy, restarts)
