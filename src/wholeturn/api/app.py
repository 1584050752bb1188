"""The routes. The app holds a running service; it neither starts nor stops it."""

import json
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from wholeturn.api import chat, completions, messages, page, responses, tokens
from wholeturn.api.bodies import Body, BodyReader
from wholeturn.api.delivery import Delivery, json_response, log_warnings
from wholeturn.api.encoding import DecodedRequest
from wholeturn.api.errors import MethodNotAllowed, NotFound
from wholeturn.api.gate import HEALTH_PATHS, Gate, error_response
from wholeturn.api.responses import ScopedStore
from wholeturn.api.store import Store, open_store
from wholeturn.core.errors import EngineUnavailable
from wholeturn.core.http import HttpOptions
from wholeturn.core.tenancy import TENANT
from wholeturn.protocol.body import Json, WireModel, checked, refusal
from wholeturn.protocol.chat import ChatBody
from wholeturn.service import Service
from wholeturn.service.control import LOAD_ADAPTER, UNLOAD_ADAPTER

_OPEN_PATHS = HEALTH_PATHS | {"/version", "/metrics", "/load"}
# vLLM's routes for other kinds of model.
_OTHER_MODELS = re.compile(r"/(v\d/)?(embed|pooling|classify|score|rerank|audio/|realtime)")

_Handler = Callable[[HttpRequest], Awaitable[Response]]


def create_app(service: Service, options: HttpOptions = HttpOptions(), store: Store | None = None) -> FastAPI:
    """The ASGI app that serves `service`. `store` takes the place of the one that the options describe."""
    routes = _Routes(service, store or open_store(options.store), options)
    table: list[tuple[str, str, _Handler, type[WireModel] | None]] = [
        ("POST", "/v1/chat/completions", routes.chat_completions, ChatBody),
        ("POST", "/v1/completions", routes.completions, completions.CompletionBody),
        ("POST", "/v1/responses", routes.responses, responses.ResponsesBody),
        ("POST", "/v1/responses/input_tokens", routes.input_tokens, responses.ResponsesBody),
        ("GET", "/v1/responses/{id}", routes.stored_response, None),
        ("DELETE", "/v1/responses/{id}", routes.delete_response, None),
        ("POST", "/v1/messages", routes.messages, messages.MessagesBody),
        ("POST", "/v1/messages/count_tokens", routes.count_tokens, messages.MessagesBody),
        ("POST", "/invocations", routes.invocations, None),
        ("POST", "/tokenize", routes.tokenize, tokens.TokenizeBody),
        ("POST", "/detokenize", routes.detokenize, tokens.DetokenizeBody),
        ("GET", "/v1/models", routes.models, None),
        ("GET", "/v1/models/{name:path}", routes.model, None),
        ("GET", "/health", routes.health, None),
        ("GET", "/live", routes.live, None),
        ("GET", "/ping", routes.health, None),
        ("POST", "/ping", routes.health, None),
        ("GET", "/version", routes.version, None),
        ("GET", "/metrics", routes.metrics, None),
        ("GET", "/load", routes.load, None),
        ("POST", LOAD_ADAPTER, routes.change_adapters, None),
        ("POST", UNLOAD_ADAPTER, routes.change_adapters, None),
        ("POST", "/sleep", routes.sleep_or_wake, None),
        ("POST", "/wake_up", routes.sleep_or_wake, None),
        ("GET", "/is_sleeping", routes.is_sleeping, None),
    ]
    app = FastAPI(
        title="wholeturn",
        version=routes.release,
        redoc_url=None,
        exception_handlers={HTTPException: _no_route},
    )
    for method, path, handler, body in table:
        app.add_api_route(path, handler, methods=[method], openapi_extra=_body_reference(body))
    for path, handler in (("/health", routes.health), ("/live", routes.live)):
        app.add_api_route(path, handler, methods=["HEAD"], include_in_schema=False)
    bodies = {body for *_, body in table if body}
    app.openapi = lambda: _openapi(app, bodies)  # type: ignore[method-assign]  # FastAPI's documented hook

    # The page's files need no key, since a browser cannot send one for them. What it asks for does.
    files = page.routes() if options.page else []
    app.router.routes += files
    if options.page:
        app.add_api_route("/page/check", routes.check, methods=["POST"], include_in_schema=False)

    app.add_middleware(
        Gate,
        options=options,
        paths={path for _, path, *_ in table},
        open_paths=_OPEN_PATHS | {file.path for file in files},
        count=service.count_http,
    )
    if options.allowed_origins:  # Outside the gate: a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


class _Routes:
    def __init__(self, service: Service, store: Store | None, options: HttpOptions) -> None:
        self.release = version("wholeturn")
        self._service = service
        self._store = store
        self._defaults = {"return_tokens_as_token_ids": options.return_tokens_as_token_ids}
        self._started_s = int(time.time())
        self._bodies = BodyReader(service.limits.max_body_bytes)

    async def chat_completions(self, http: HttpRequest) -> Response:
        return await self._complete(await self._bodies.read(http), is_chat=True)

    async def completions(self, http: HttpRequest) -> Response:
        return await self._complete(await self._bodies.read(http), is_chat=False)

    async def invocations(self, http: HttpRequest) -> Response:
        """SageMaker's one route, where the body shows which format it is in."""
        body = await self._bodies.read(http)
        if "messages" not in body.json and "prompt" not in body.json:
            raise refusal("", "should have messages, as a chat completion does, or a prompt")
        return await self._complete(body, is_chat="messages" in body.json)

    async def responses(self, http: HttpRequest) -> Response:
        return Delivery(self._service, await self._decoded_response(http))

    async def input_tokens(self, http: HttpRequest) -> Response:
        counted = await self._count(await self._decoded_response(http))
        return json_response({"object": "response.input_tokens", **counted})

    async def stored_response(self, http: HttpRequest) -> Response:
        if http.query_params.get("stream") == "true":
            raise refusal("stream", "is not supported for a stored response")
        return Response(
            await self._scoped_store().response(http.path_params["id"]), media_type="application/json"
        )

    async def delete_response(self, http: HttpRequest) -> Response:
        await self._scoped_store().delete(http.path_params["id"])
        return json_response({"id": http.path_params["id"], "object": "response", "deleted": True})

    async def messages(self, http: HttpRequest) -> Response:
        decode = partial(messages.decode, headers=http.headers)
        return Delivery(self._service, await self._decoded(http, decode))

    async def count_tokens(self, http: HttpRequest) -> Response:
        return json_response(await self._count(await self._decoded(http, messages.decode)))

    async def tokenize(self, http: HttpRequest) -> Response:
        body = await self._bodies.read(http)
        request, spelled = await self._bodies.work(body.size_bytes, lambda: tokens.decode(body.json, body.id))
        ids = await self._service.tokenize(replace(request, tenant=TENANT.get()))
        strings, limit = None, self._service.max_model_len
        if spelled:
            strings = await self._bodies.work(len(ids), lambda: self._service.token_strings(ids))
        return json_response(
            {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": strings}
        )

    async def detokenize(self, http: HttpRequest) -> Response:
        body = await self._bodies.read(http)
        fields = await self._bodies.work(body.size_bytes, lambda: checked(tokens.DetokenizeBody, body.json))
        await self._service.require_model(fields.model)
        text = await self._bodies.work(body.size_bytes, lambda: self._service.detokenize(fields.tokens))
        return json_response({"prompt": text})

    async def check(self, http: HttpRequest) -> Response:
        """What the check is stricter about than the server, such as a dangling `$ref`, is only a warning."""
        decoded = await self._decoded(http, chat.decode)
        report = await self._service.examine(decoded.requests[0])
        faults = (f"{part.name}: {part.error}" for part in report.parts if part.error)
        warnings = [*decoded.warnings, *filter(None, [report.error]), *faults]
        parts = [asdict(part) for part in report.parts if not part.error]
        return json_response({"servable": True, "warnings": warnings, "parts": parts})

    async def models(self, http: HttpRequest) -> Response:
        await self._service.control.list_adapters()
        names = self._service.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(self._card, names)), **page})

    async def model(self, http: HttpRequest) -> Response:
        await self._service.require_model(name := http.path_params["name"])
        return json_response(self._card(name))

    async def health(self, http: HttpRequest) -> Response:
        if not self._service.healthy:
            raise EngineUnavailable("The server cannot generate now.")
        return Response()

    async def live(self, http: HttpRequest) -> Response:
        return Response()

    async def version(self, http: HttpRequest) -> Response:
        return json_response({"version": self.release})

    async def metrics(self, http: HttpRequest) -> Response:
        return Response(await self._service.metrics(), media_type="text/plain; version=0.0.4")

    async def load(self, http: HttpRequest) -> Response:
        return json_response({"server_load": await self._service.total_choices()})

    async def change_adapters(self, http: HttpRequest) -> Response:
        body = (await self._bodies.read(http)).json
        if not isinstance(body.get("lora_name"), str):
            raise refusal("lora_name", "should be a string")
        answers = await self._service.control.call(http.scope["route"].path, body)
        return Response(answers[0])

    async def sleep_or_wake(self, http: HttpRequest) -> Response:
        answers = await self._service.control.call(f"{http.scope['route'].path}?{http.url.query}", {})
        return Response(answers[0], media_type="application/json")

    async def is_sleeping(self, http: HttpRequest) -> Response:
        answers = await self._service.control.call("/is_sleeping")
        return json_response({"is_sleeping": any(json.loads(answer)["is_sleeping"] for answer in answers)})

    async def _complete(self, body: Body, is_chat: bool) -> Response:
        decode = chat.decode if is_chat else partial(completions.decode, service=self._service)
        unset = {name: value for name, value in self._defaults.items() if body.json.get(name) is None}
        body = replace(body, json=body.json | unset)
        return Delivery(self._service, await self._bodies.decode(body, decode))

    async def _decoded(
        self, http: HttpRequest, decode: Callable[[Json, str], DecodedRequest]
    ) -> DecodedRequest:
        return await self._bodies.decode(await self._bodies.read(http), decode)

    async def _decoded_response(self, http: HttpRequest) -> DecodedRequest:
        body, store = await self._bodies.read(http), self._scoped_store()
        earlier = await store.earlier_items(body.json)
        decode = partial(responses.decode, headers=http.headers, store=store, earlier=earlier)
        body = replace(body, size_bytes=body.size_bytes + store.recalled_bytes)
        return await self._bodies.decode(body, decode)

    async def _count(self, decoded: DecodedRequest) -> Json:
        warned = {"warnings": log_warnings(decoded.warnings)} if decoded.warnings else {}
        return {"input_tokens": len(await self._service.tokenize(decoded.requests[0])), **warned}

    def _card(self, name: str) -> Json:
        """One card serves OpenAI's SDKs, Anthropic's and vLLM's own tools."""
        base = self._service.names[0]
        return {
            "id": name,
            "object": "model",
            "created": self._started_s,
            "owned_by": "wholeturn",
            "root": base,
            "parent": base if name in self._service.control.adapters else None,
            "max_model_len": self._service.max_model_len,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._started_s, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": self._service.max_model_len,
        }

    def _scoped_store(self) -> ScopedStore:
        return ScopedStore(self._store, TENANT.get(), self._service.limits.max_body_bytes)


async def _no_route(http: HttpRequest, error: HTTPException) -> Response:
    path = http.scope["path"][:200]
    if error.status_code == 405:
        return error_response(
            http.scope, MethodNotAllowed(f"{path} does not take {http.method}."), error.headers
        )
    cause = ": embeddings, pooling, scoring and audio are not served" if _OTHER_MODELS.search(path) else ""
    return error_response(http.scope, NotFound(f"There is no route {path}{cause}."))


def _body_reference(body: type[WireModel] | None) -> Json | None:
    if body is None:
        return None
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _openapi(app: FastAPI, bodies: set[type[WireModel]]) -> Json:
    """The handlers read their own bodies, so FastAPI has to be told the models."""
    if app.openapi_schema is None:
        _, schemas = models_json_schema(
            [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
        )
        document = get_openapi(title=app.title, version=app.version, routes=app.routes)
        app.openapi_schema = document | {"components": {"schemas": schemas["$defs"]}}
    return app.openapi_schema
