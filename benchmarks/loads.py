"""Loads for the scripted GLM stand-in, as requests that vLLM alone takes too. Each checks its answers."""

import asyncio
import itertools
import json
import random
import time
from contextlib import suppress

from tests.support import vllm
from tests.support.chats import function, json_format
from tests.support.scripted import Script, tokens_of

STRING = {"type": "string"}
PERSON = function("", name=STRING, age={"type": "integer"}, city=STRING)["function"]["parameters"]
PEOPLE = json_format(people={"type": "array", "items": PERSON})
WORDS = ["Ada", "Grace", "Alan", "Edsger", "Barbara", "Lisbon", "Osaka", "Nairobi", "Lima", "Oslo"]
CALL = "<tool_call>tool_0<arg_key>query</arg_key><arg_value>Oslo</arg_value></tool_call>"


def document(people):
    chance = random.Random(0)
    rows = [
        {"name": " ".join(chance.sample(WORDS, 2)), "age": chance.randrange(99), "city": chance.choice(WORDS)}
        for _ in range(people)
    ]
    return json.dumps({"people": rows})


def deltas(stream):
    for line in stream.split(b"\n\n")[:-1]:
        if line.startswith(b"data: {"):
            yield from (choice["delta"] for choice in json.loads(line[6:])["choices"])


def written(delta):
    calls = delta.get("tool_calls") or ()
    return (delta.get("content") or "") + "".join(call["function"].get("arguments") or "" for call in calls)


class Loads:
    def __init__(self, model):
        self._model = model
        self._salts = itertools.count()  # so that nothing is found in a cache unless the load means it to be
        self.answer = document(22)
        self.answer_tokens = len(tokens_of(model, self.answer))
        self._agents_tools = [function("save", people={"type": "array", "items": PERSON}), *self.tools(7)]

    def body(self, said, messages="List some people.", thinking=False, **fields):
        return json.dumps(
            {
                "messages": [{"role": "user", "content": messages}]
                if isinstance(messages, str)
                else messages,
                "chat_template_kwargs": {"enable_thinking": thinking},
                "stream": True,
                "max_tokens": 4000,
                "vllm_xargs": vllm.xargs(self._model, Script(said)),
            }
            | fields
        )

    def post(self, session, body):
        return session.post("/v1/chat/completions", data=body, headers={"content-type": "application/json"})

    async def send(self, session, body):
        async with self.post(session, body) as response:
            reply = await response.read()
        assert response.status == 200 and b'"error"' not in reply, reply[-500:]
        return reply

    async def first_text_s(self, session, body):
        started, stream = time.perf_counter(), b""
        async with self.post(session, body) as response:
            while not any(delta.get("reasoning") or delta.get("content") for delta in deltas(stream)):
                data = await response.content.readany()
                assert data, stream
                stream += data
            elapsed_s = time.perf_counter() - started
            await response.read()
        await asyncio.sleep(0.005)  # let both servers finish with it
        return elapsed_s

    async def streams(self, session, kind="schema", count=64, rounds=2):
        """Returns the tokens that were sent, and the seconds that it took."""

        async def client():
            return [await self.send(session, body) for _ in range(rounds)]

        if kind == "tools":  # as agents send them: several, not strict, and the model chooses
            people = json.dumps(json.loads(self.answer)["people"])
            said = f"<tool_call>save<arg_key>people</arg_key><arg_value>{people}</arg_value></tool_call>"
            body = self.body(said, tools=self._agents_tools)
        else:
            said = self.answer.replace("}, {", "}, x {") if kind == "slips" else self.answer
            body = self.body(said, response_format=PEOPLE)
        started = time.perf_counter()
        replies = await asyncio.gather(*(client() for _ in range(count)))
        elapsed_s = time.perf_counter() - started
        for reply in itertools.chain(*replies):
            assert json.loads("".join(map(written, deltas(reply)))) == json.loads(self.answer), reply
        return self.answer_tokens * count * rounds, elapsed_s

    def tool(self, number):
        salt = next(self._salts)
        optional = {
            f"limit_{salt}": {"type": "integer", "minimum": 1, "description": "How many to return"},
            "order": {"enum": ["newest", "oldest", f"by_{salt}"]},
            "tags": {"type": "array", "items": STRING},
        }
        parameters = {
            "type": "object",
            "properties": {"query": STRING} | optional,
            "required": ["query"],
            "additionalProperties": False,
        }
        described = {"name": f"tool_{number}", "description": f"Search the records of kind {number}."}
        return {"type": "function", "function": described | {"parameters": parameters}}

    def tools(self, count):
        return [self.tool(number) for number in range(count)]

    async def changing_tools(self, session, tools, turns=10):
        """At each turn one tool gives way to another with a new name and schema, which the model calls."""
        for turn in range(1, turns + 1):
            tools[turn] = self.tool(number := 1000 + next(self._salts))
            reply = await self.send(session, self.body(CALL.replace("tool_0", f"tool_{number}"), tools=tools))
            assert any(delta.get("tool_calls") for delta in deltas(reply)), reply

    def history(self, tokens):
        """A conversation of about that many tokens, in messages of a thousand."""
        chance = random.Random(next(self._salts))

        def text():
            return " ".join(f"{chance.choice(WORDS)} wrote line {chance.randrange(999)}." for _ in range(100))

        each = len(tokens_of(self._model, text())) + 2
        roles = itertools.islice(itertools.cycle(["user", "assistant"]), tokens // each | 1)
        return [{"role": role, "content": text()} for role in roles]

    def next_turn(self, history):
        history += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]
        return self.body("Done.", history)

    async def abandoned_tools(self, session, bodies):
        async def leave(body):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.send(session, body), 1.5)

        await asyncio.gather(*map(leave, bodies))

    async def scored(self, session):
        said = " ".join(map(str, range(1000, 1400)))
        await self.send(session, self.body(said, stream=False, n=4, logprobs=True, top_logprobs=20))
