"""With real weights, a kill changes no token."""

import asyncio

import httpx

from tests.support.chats import chat, json_format

STORY = {"messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": 48, "min_tokens": 48}
RECORD = {"response_format": json_format(story={"type": "string"})}
SEEDED = {"temperature": 1, "seed": 7, "frequency_penalty": 0.5, "repetition_penalty": 1.1}


async def test_greedy_and_seeded_answers_are_the_same_across_a_kill(real_service, server_url):
    async with httpx.AsyncClient(base_url=server_url) as http:

        def answers():
            kinds = {"temperature": 0}, SEEDED | {"stream": True}, SEEDED | RECORD
            return asyncio.gather(*(chat(http, **STORY, **fields) for fields in kinds))

        undisturbed, disturbed = await answers(), answers()
        choices = real_service._runner.choices
        while sum(len(each.turn or ()) > 12 for each in list(choices)) < 3:
            assert not disturbed.done()
            await asyncio.sleep(0.005)
        real_service.engine._instance.child.kill()
        assert await disturbed == undisturbed and real_service.engine.status().restarts
