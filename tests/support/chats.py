"""Chat requests over HTTP, each answer gathered into one value whether it was streamed or not."""

import json
from dataclasses import dataclass, field


def function(name, /, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "parameters": schema | {"additionalProperties": False}},
    }


def json_format(**properties):
    schema = function("", **properties)["function"]["parameters"]
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@dataclass
class Answer:
    status: int = field(compare=False)
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    finish: str | None = None
    closure: dict | None = None
    error: str | None = None  # its code
    tokens: int | None = None

    def add(self, body):
        self.error = body.get("error", {}).get("code", self.error)
        self.tokens = (body.get("usage") or {}).get("completion_tokens", self.tokens)
        for choice in body.get("choices", ()):
            part = choice.get("message") or choice["delta"]
            self.reasoning += part.get("reasoning") or ""
            self.content += part.get("content") or ""
            for call in part.get("tool_calls") or ():
                if name := call["function"].get("name"):
                    self.calls.append([name, ""])
                self.calls[-1][1] += call["function"].get("arguments") or ""
            assert not (self.finish and choice["finish_reason"]), "a second ending"
            self.finish, self.closure = choice["finish_reason"] or self.finish, choice.get("closure")


async def chat(http, stream=False, **fields):
    body = {"messages": [{"role": "user", "content": "Say hello"}], "stream": stream} | fields
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    response = await http.post("/v1/chat/completions", json=body | usage, timeout=120)
    answer = Answer(response.status_code)
    if stream and response.is_success:
        *events, last = (line[6:] for line in response.text.split("\n") if line.startswith("data: "))
        assert last == "[DONE]"
        for event in events:
            answer.add(json.loads(event))
    else:
        answer.add(response.json())
    answer.calls = [(name, json.loads(arguments)) for name, arguments in answer.calls]
    return answer
