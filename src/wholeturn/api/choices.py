"""The envelope that chat and text completions share: a list of choices, usage, and `[DONE]`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from wholeturn.api.encoding import EventBatch, ResponseMeta, logprob, one_line, own_fields, sse, to_json
from wholeturn.api.errors import openai_error
from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import Finished
from wholeturn.protocol.body import Json
from wholeturn.protocol.generation import GenerationFields

_DONE = b"data: [DONE]\n\n"


class ChoicesEncoder(ABC):
    """The base of both completion encoders. It adds each choice's index and ending, and the usage."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    nothing: ClassVar[Json]  # the fields of a streamed choice that adds nothing

    def __init__(self, meta: ResponseMeta, asked: GenerationFields) -> None:
        self._meta = meta
        self._asked = asked
        self._finished: dict[int, Finished] = {}
        self._envelope = {
            "id": f"{self.id_prefix}-{meta.id}",
            "object": self.chunk_object,
            "created": meta.created_s,
            "model": meta.model,
        }
        self._chunk_head = b"data: " + one_line(self._envelope)[:-1] + b',"choices":['

    @abstractmethod
    def opening(self, index: int) -> Json: ...

    @abstractmethod
    def deltas(self, index: int, batch: EventBatch) -> list[Json]: ...

    @abstractmethod
    def collect(self, index: int, deltas: Iterable[Json]) -> None:
        """Keep a choice's deltas for `content`."""

    @abstractmethod
    def content(self, index: int) -> Json: ...

    def about_prompt(self) -> Json:
        """Fields for the whole response, or for its first chunk."""
        return {}

    def start(self) -> bytes:
        first = sse({**self._envelope, "choices": [_choice(0, self.opening(0))], **self._about()})
        others = (self._chunk(index, self.opening(index)) for index in range(1, self._meta.choices))
        return first + b"".join(others)

    def feed(self, index: int, batch: EventBatch) -> bytes:
        deltas = self.deltas(index, batch)
        if batch.finished:
            self._finished[index] = batch.finished
        if not self._meta.stream:
            self.collect(index, deltas)
            return b""
        if batch.finished:
            deltas.append(self.nothing | self._ending(batch.finished))
        return b"".join([self._chunk(index, delta) for delta in deltas])

    def alive(self) -> bytes:
        return b"".join(self._chunk(index, self.nothing) for index in self._unfinished()[:1])

    async def finish(self) -> bytes:
        if self._meta.stream:
            usage = {**self._envelope, "choices": [], "usage": self._usage()}
            return sse(usage) + _DONE if self._asked.stream_options.include_usage else _DONE
        choices = [
            _choice(index, self.content(index) | self._ending(self._finished[index]))
            for index in range(self._meta.choices)
        ]
        answer = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return to_json(self._envelope | answer | self._about())

    def abort(self, error: WholeturnError) -> bytes:
        aborted = self.nothing | {"finish_reason": "abort"}
        chunks = (self._chunk(index, aborted) for index in self._unfinished())
        return b"".join(chunks) + sse(openai_error(error)) + _DONE

    def _about(self) -> Json:
        return self.about_prompt() | self._meta.warned()

    def _ending(self, finished: Finished) -> Json:
        ending = {"finish_reason": finished.reason, "stop_reason": finished.stopped_by}
        return ending | own_fields(finished, self._meta) | _token_fields(finished)

    def _unfinished(self) -> list[int]:
        return [index for index in range(self._meta.choices) if index not in self._finished]

    def _chunk(self, index: int, fields: Json) -> bytes:
        return b"%b%b]}\n\n" % (self._chunk_head, one_line(_choice(index, fields)))

    def _usage(self) -> Json:
        endings = self._finished
        read = self._meta.prompt_tokens + sum(each.added_prompt_tokens for each in endings.values())
        written = sum(each.completion_tokens for each in endings.values())
        # A prompt is counted once, and its later choices read what the first one computed.
        cached = sum(
            min(endings[index].cached_tokens for index in range(first, first + self._asked.n))
            for first in range(0, len(endings), self._asked.n)
        )
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.reasoning_tokens for each in endings.values())
            },
        }


def _choice(index: int, fields: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None, **fields}


def _token_fields(finished: Finished) -> Json:
    """A stream gets these with its ending, since until then a token may be written again in another way."""
    if finished.tokens is None:
        return {}
    end = finished.end_token
    return {
        "token_ids": [token for token, _ in finished.tokens],
        "token_origins": ["chosen" if origin == "drafted" else origin for _, origin in finished.tokens],
        "end_token": end and {"id": end.id, "logprob": logprob(end)},
    }
