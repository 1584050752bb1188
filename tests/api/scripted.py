"""The app around the real service, with a model that writes what a test tells it to."""

import json
from contextlib import asynccontextmanager

import httpx

from tests.support.models import smollm2
from tests.support.scripted import Script, ScriptedEngine, scripted_service
from wholeturn.api import HttpOptions, create_app
from wholeturn.core.request import ToolCall

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WRITE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ASK = [{"role": "user", "content": "Go."}]
WRITING = {
    CHAT: {
        "messages": ASK,
        "tools": [{"type": "function", "function": {"name": "write", "parameters": WRITE}}],
    },
    RESPONSES: {"input": "Go.", "tools": [{"type": "function", "name": "write", "parameters": WRITE}]},
    MESSAGES: {"messages": ASK, "tools": [{"name": "write", "input_schema": WRITE}]},
}


def calling(name, /, **arguments):
    return smollm2().layout.spell_calls([ToolCall("", name, json.dumps(arguments))])


class Served(httpx.AsyncClient):
    def __init__(self, service, options):
        super().__init__(transport=httpx.ASGITransport(create_app(service, options)), base_url="http://test")
        self.engine = service.engine

    @property
    def prompt(self):
        return smollm2().vocabulary.spell(self.engine.jobs[-1].prompt).decode()

    async def ask(self, path, written=None, headers=None, **body):
        if written is not None:
            self.engine.script = written if isinstance(written, Script) else Script(written)
        return await self.post(path, json=body, headers=headers)


@asynccontextmanager
async def served(written="Hello", context_tokens=8192, **options):
    engine = ScriptedEngine(smollm2(), Script(written), max_model_len=context_tokens)
    async with scripted_service(engine=engine) as service, Served(service, HttpOptions(**options)) as http:
        yield http
