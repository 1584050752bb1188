"""Closed-loop streaming clients, and the one judge of what counts as a valid answer."""

import asyncio
import json
import statistics
import time
from dataclasses import dataclass

import httpx
import jsonschema_rs

from benchmarks.speed.workloads import call_schema

# Both servers have defaults of their own for these.
GREEDY = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Answer:
    text: str = ""  # a call is written as {"name": ..., "arguments": ...}
    finish_reason: str | None = None
    tokens: int = 0
    first_token_s: float | None = None
    total_s: float = 0.0


def connect(url):
    return httpx.AsyncClient(base_url=url, timeout=1800, limits=httpx.Limits(max_connections=None))


async def ask(http, body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    answer, name, started_s = Answer(), "", time.perf_counter()
    async with http.stream("POST", route, json=body | GREEDY) as response:
        if response.is_error:
            raise RuntimeError(f"{response.status_code}: {(await response.aread()).decode()}")
        async for line in response.aiter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            answer.tokens = (chunk.get("usage") or {}).get("completion_tokens", answer.tokens)
            for choice in chunk.get("choices", ()):
                delta = choice.get("delta", {})
                answer.text += choice.get("text") or delta.get("content") or ""
                for call in delta.get("tool_calls") or ():
                    name += call["function"].get("name") or ""
                    answer.text += call["function"].get("arguments") or ""
                answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
            if answer.text and answer.first_token_s is None:
                answer.first_token_s = time.perf_counter() - started_s
    answer.total_s = time.perf_counter() - started_s
    if name:
        answer.text = f'{{"name": {json.dumps(name)}, "arguments": {answer.text}}}'
    return answer


def is_valid(request, answer):
    """An answer that the server had to close does not count, though it meets the schema."""
    if "tools" in request:
        schema = call_schema(request["tools"])
    elif "response_format" in request:
        schema = request["response_format"]["json_schema"]["schema"]
    else:
        return bool(answer.text)
    try:
        value = json.loads(answer.text)
    except ValueError:
        return False
    return answer.finish_reason in ("stop", "tool_calls") and jsonschema_rs.is_valid(schema, value)


async def converse(url, conversations, clients):
    """Returns the answers, in the order of the requests, and the time that all took."""
    answers, waiting = {}, iter(enumerate(conversations))

    async def client(http):
        for index, conversation in waiting:
            answers[index] = [await ask(http, body) for body in conversation]

    async with connect(url) as http:
        started_s = time.perf_counter()
        await asyncio.gather(*(client(http) for _ in range(clients)))
        elapsed_s = time.perf_counter() - started_s
    return [answer for index in sorted(answers) for answer in answers[index]], elapsed_s


def summarise(requests, answers, elapsed_s):
    valid = sum(is_valid(request, answer) for request, answer in zip(requests, answers, strict=True))
    tokens = sum(answer.tokens for answer in answers)
    return {
        "requests": len(answers),
        "valid": valid,
        "valid_per_s": round(valid / elapsed_s, 3),
        "tokens_per_s": round(tokens / elapsed_s, 1),
        "tokens_per_answer": round(tokens / len(answers), 1),
        "first_token_s": round(statistics.median(a.first_token_s or a.total_s for a in answers), 3),
    }
