"""OpenTelemetry: one span for each request, between the caller's span and the engine's.

A span holds counts, times and endings, and never a prompt or an answer.
"""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wholeturn.core.errors import SetupError

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


@dataclass(frozen=True, slots=True)
class RequestSpan:
    """A request's span. Without an endpoint there is none, and the caller's context goes on unchanged."""

    context: Mapping[str, str]  # the headers that continue the trace
    _recorded: Any = None

    def end(self, attributes: Mapping[str, Any], error: str | None) -> None:
        if self._recorded:
            from opentelemetry.trace import StatusCode

            self._recorded.set_attributes(attributes)
            if error:
                self._recorded.set_attribute("error.type", error)
                self._recorded.set_status(StatusCode.ERROR)
            self._recorded.end()


class Telemetry:
    """Makes spans, and sends them to an OTLP endpoint in the way that vLLM does."""

    def __init__(self, endpoint: str | None = None) -> None:
        self._provider = _provider(endpoint) if endpoint else None

    def begin(self, callers: Mapping[str, str], age_s: float) -> RequestSpan:
        if self._provider is None:
            return RequestSpan(callers)
        from opentelemetry import propagate, trace

        span = self._provider.get_tracer("wholeturn").start_span(
            "wholeturn.request",
            propagate.extract(callers),
            trace.SpanKind.SERVER,
            start_time=time.time_ns() - int(age_s * 1e9),
        )
        propagate.inject(context := dict[str, str](), trace.set_span_in_context(span))
        return RequestSpan(context, span)

    def close(self) -> None:
        """Send what is left."""
        if self._provider:
            self._provider.shutdown()


def _provider(endpoint: str) -> Any:
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise SetupError("--otlp-traces-endpoint needs wholeturn's `otel` extra") from None
    if (protocol := os.environ.get(_PROTOCOL, "grpc")) not in ("grpc", "http/protobuf"):
        raise SetupError(f"{_PROTOCOL} must be grpc or http/protobuf, not {protocol!r}")
    exporter = GrpcExporter(endpoint, insecure=True) if protocol == "grpc" else HttpExporter(endpoint)
    name = os.environ.get("OTEL_SERVICE_NAME", "wholeturn")
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider
