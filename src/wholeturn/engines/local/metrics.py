"""What the embedded engine counts, under the names of vLLM's metrics."""

from dataclasses import dataclass, fields

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from wholeturn.core.fields import described


@dataclass(slots=True)
class Counters:
    """Totals since the child started."""

    prefix_cache_queries: int = described(0, "Prompt tokens looked up in the prefix cache.")
    prefix_cache_hits: int = described(0, "Prompt tokens found in the prefix cache.")
    num_preemptions: int = described(0, "Times that a job gave up its KV cache to make room.")
    spec_decode_num_drafts: int = described(0, "Spans that held draft tokens.")
    spec_decode_num_draft_tokens: int = described(0, "Draft tokens verified.")
    spec_decode_num_accepted_tokens: int = described(0, "Draft tokens that were right.")


def render(model: str, running: int, waiting: int, kv_usage: float, counters: Counters) -> str:
    registry, labels = CollectorRegistry(), {"model_name": model, "engine": "0"}
    for name, meaning, value in (
        ("num_requests_running", "Jobs that hold KV blocks.", running),
        ("num_requests_waiting", "Jobs that wait for KV blocks.", waiting),
        ("kv_cache_usage_perc", "Share of the KV cache in use.", kv_usage),
    ):
        Gauge(f"vllm:{name}", meaning, labels, registry=registry).labels(**labels).set(value)
    for field in fields(counters):
        counter = Counter(f"vllm:{field.name}", field.metadata["help"], labels, registry=registry)
        counter.labels(**labels).inc(getattr(counters, field.name))
    lines = generate_latest(registry).decode().splitlines(keepends=True)
    return "".join(line for line in lines if "_created" not in line)  # they would all say "now"
