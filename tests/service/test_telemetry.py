"""A request's span, as a collector receives it."""

import httpx
import pytest
from aiohttp import web

from tests.support.chats import chat
from tests.support.models import smollm2
from tests.support.scripted import InlineWorkers, Script, ScriptedEngine
from wholeturn.api import create_app
from wholeturn.core.limits import Limits
from wholeturn.service import Service

otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


async def test_the_callers_trace_goes_on_into_the_engine_and_holds_no_text(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)  # the tests of clients set it
    received = []

    async def collect(request):
        received.append(await request.read())
        return web.Response()

    await (collector := web.ServerRunner(web.Server(collect))).setup()
    await web.TCPSite(collector, "127.0.0.1", 0).start()
    endpoint = f"http://127.0.0.1:{collector.addresses[0][1]}/v1/traces"
    model, engine = smollm2(), ScriptedEngine(smollm2(), Script("A secret answer"))
    service = Service(model, engine, ["m"], workers=InlineWorkers(model, Limits()), traces_endpoint=endpoint)
    transport, headers = httpx.ASGITransport(create_app(service)), {"traceparent": f"00-{TRACE}-{CALLER}-01"}
    async with (
        service,
        httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as http,
    ):
        answer = await chat(http, messages=[{"role": "user", "content": "A secret question"}])
    await collector.cleanup()

    (span,) = otlp.ExportTraceServiceRequest.FromString(received[0]).resource_spans[0].scope_spans[0].spans
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, CALLER)
    assert engine.jobs[0].trace_context["traceparent"].startswith(f"00-{TRACE}-{span.span_id.hex()}-")
    counts = {each.key: each.value.int_value for each in span.attributes}
    assert counts["gen_ai.usage.output_tokens"] == answer.tokens and b"secret" not in received[0]
