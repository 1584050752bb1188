"""Finds out which kind of server answers at an address."""

from wholeturn.engines.llama.client import LlamaClient
from wholeturn.engines.remote.client import Client, Visit
from wholeturn.engines.remote.connection import UNREADABLE, Mismatch
from wholeturn.engines.vllm.client import VllmClient


async def greet(visit: Visit) -> Client:
    """A client whose server has generated a token, and has shown that it has our vocabulary."""
    try:
        cards = (await visit.http.json("/v1/models"))["data"]
        for kind in (LlamaClient, VllmClient):
            if kind.recognises(cards[0]):
                return await kind.greet(visit, cards)
    except UNREADABLE:
        pass
    raise Mismatch("it does not answer as vLLM or llama-server does")
