"""The envelope that chat and text completions share: a list of choices, usage, and `[DONE]`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import ClassVar

from wholeturn.api.body import Json
from wholeturn.api.encoding import Heading, Passage, closure_field, sse
from wholeturn.api.errors import openai_error
from wholeturn.core.errors import WholeturnError
from wholeturn.core.events import Finished

_DONE = "data: [DONE]\n\n"


class ChoicesEncoder(ABC):
    """A subclass writes what a choice holds; this class adds its index and its ending."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    nothing: ClassVar[Json]  # the fields of a streamed choice that adds nothing

    def __init__(self, heading: Heading, include_usage: bool) -> None:
        self._heading = heading
        self._include_usage = include_usage
        self._finished: dict[int, Finished] = {}
        self._envelope = {
            "id": f"{self.id_prefix}-{heading.id}",
            "object": self.chunk_object,
            "created": heading.created_s,
            "model": heading.model,
        }

    @abstractmethod
    def opening(self, index: int) -> Json: ...

    @abstractmethod
    def deltas(self, index: int, passage: Passage) -> Iterator[Json]: ...

    @abstractmethod
    def content(self, index: int, passage: Passage) -> Json: ...

    def whole(self, passages: dict[int, Passage]) -> Json:
        endings = {index: passage.finished for index, passage in passages.items() if passage.finished}
        choices = [
            _choice(index, self.content(index, passages[index]) | _ending(endings[index]))
            for index in range(self._heading.choices)
        ]
        answer = {"object": self.whole_object, "choices": choices, "usage": self._usage(endings.values())}
        return self._envelope | answer | self._heading.warned()

    def start(self) -> str:
        return "".join(
            self._chunk(index, self.opening(index), **(self._heading.warned() if index == 0 else {}))
            for index in range(self._heading.choices)
        )

    def feed(self, index: int, passage: Passage) -> str:
        chunks = [self._chunk(index, delta) for delta in self.deltas(index, passage)]
        if passage.finished:
            self._finished[index] = passage.finished
            chunks.append(self._chunk(index, self.nothing | _ending(passage.finished)))
        return "".join(chunks)

    def finish(self) -> str:
        if not self._include_usage:
            return _DONE
        return sse({**self._envelope, "choices": [], "usage": self._usage(self._finished.values())}) + _DONE

    def abort(self, error: WholeturnError) -> str:
        unfinished = (index for index in range(self._heading.choices) if index not in self._finished)
        chunks = (self._chunk(index, self.nothing | {"finish_reason": "abort"}) for index in unfinished)
        return "".join(chunks) + sse(openai_error(error)) + _DONE

    def _chunk(self, index: int, fields: Json, **extra: object) -> str:
        return sse({**self._envelope, "choices": [_choice(index, fields)], **extra})

    def _usage(self, endings: Collection[Finished]) -> Json:
        written = sum(each.completion_tokens for each in endings)
        return {
            "prompt_tokens": self._heading.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self._heading.prompt_tokens + written,
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in endings)},
        }


def _choice(index: int, fields: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None, **fields}


def _ending(finished: Finished) -> Json:
    return {
        "finish_reason": finished.reason,
        "stop_reason": finished.stopped_by,
        **closure_field(finished.closure),
    }
