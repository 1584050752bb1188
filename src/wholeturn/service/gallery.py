"""Takes a chat's pictures from URLs to their places in the prompt.

Each is fetched, decoded in a worker, and expanded by the engine, which alone knows how many tokens it
becomes. A client sends its pictures again at each turn, so the result is kept, by the hash of the bytes.
"""

import asyncio
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from cachetools import LRUCache

from wholeturn.core.errors import EngineStalled, RequestError
from wholeturn.core.job import PictureFile, PlacedPicture
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.core.request import Chat, Picture
from wholeturn.engines import Engine
from wholeturn.model.blindness import just_attached, with_pictures
from wholeturn.pictures.fetching import fetch
from wholeturn.service.planning import Workers
from wholeturn.turn.prompt import Prompt

_AT_ONCE = 4  # of one request's pictures, so that those of others get their turn
_DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _Expanded:
    file: PictureFile
    tokens: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return len(self.file.data) + 8 * len(self.tokens)


@dataclass(frozen=True, slots=True)
class Shown:
    """A chat whose pictures are ready. Each has its digest for a source, so it travels light."""

    chat: Chat
    _pictures: Mapping[str | bytes, _Expanded]
    _warnings: tuple[str, ...]

    def expand(self, prompt: Prompt, placeholder: int) -> Prompt:
        """`prompt`, which was made from `chat`, with each placeholder replaced by its picture's tokens."""
        if (places := prompt.tokens.count(placeholder)) != len(prompt.unplaced):
            raise RequestError(
                f"The model's chat template has places for {places} of these {len(prompt.unplaced)} images",
                "messages",
            )
        tokens: list[int] = []
        placed, read = [], 0
        for picture in prompt.unplaced:
            expanded, at = self._pictures[picture.source], prompt.tokens.index(placeholder, read)
            tokens += prompt.tokens[read:at]
            placed.append(
                PlacedPicture(expanded.file, len(tokens), len(tokens) + len(expanded.tokens), placeholder)
            )
            tokens += expanded.tokens
            read = at + 1
        return replace(
            prompt,
            tokens=(*tokens, *prompt.tokens[read:]),
            warnings=self._warnings + prompt.warnings,
            unplaced=(),
            pictures=tuple(placed),
        )


class Gallery:
    def __init__(self, engine: Engine, workers: Workers, media: MediaOptions, limits: Limits) -> None:
        self._engine = engine
        self._workers = workers
        self._media = media
        self._limits = limits
        self._kept: LRUCache[tuple[int, bytes], _Expanded] = LRUCache(
            limits.image_cache_bytes, lambda kept: min(kept.size_bytes, limits.image_cache_bytes)
        )

    async def show(self, chat: Chat) -> Shown:
        """Past a limit it is the oldest pictures that give way, so that a long session can go on."""
        new, most = just_attached(chat), self._media.max_pictures
        too_many = f"the request is over the limit of {most} images (--limit-mm-per-prompt)"
        if not most:
            too_many = "this server takes no images (--language-model-only, --limit-mm-per-prompt)"
        if len(new) > most:
            raise _naming(new[most], RequestError(too_many))
        every = [picture for message in chat.messages for picture in message.pictures]
        wanted = list({id(picture): picture for picture in (*new, *reversed(every))}.values())[:most]
        outcomes = await self._prepare_all(wanted, len(new))
        ready: dict[str | bytes, _Expanded] = {}

        def prepared(picture: Picture) -> Picture:
            outcome = outcomes.get(id(picture)) or RequestError(too_many)
            if isinstance(outcome, RequestError):
                raise _naming(picture, outcome)
            ready[outcome.file.digest] = outcome
            return Picture(outcome.file.digest, picture.param)

        warnings: list[str] = []
        return Shown(with_pictures(chat, prepared, warnings), ready, tuple(warnings))

    async def _prepare_all(self, pictures: list[Picture], needed: int) -> dict[int, _Expanded | RequestError]:
        """By each picture's identity. The first `needed` must not fail."""
        outcomes: dict[int, _Expanded | RequestError] = {}
        room_bytes = self._limits.image_cache_bytes
        too_large = RequestError(f"the request's images take over {room_bytes:,} bytes (--image-cache-bytes)")
        queue = enumerate(pictures)

        async def work() -> None:
            nonlocal room_bytes
            for rank, picture in queue:
                try:
                    expanded = await self._prepare(picture) if room_bytes >= 0 else None
                    room_bytes -= expanded.size_bytes if expanded else 0
                    outcome = outcomes[id(picture)] = expanded if expanded and room_bytes >= 0 else too_large
                except RequestError as error:
                    outcome = outcomes[id(picture)] = error
                if rank < needed and isinstance(outcome, RequestError):
                    raise _naming(picture, outcome)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in pictures[:_AT_ONCE]:
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return outcomes

    async def _prepare(self, picture: Picture) -> _Expanded:
        source = picture.source
        if isinstance(source, str) and not _DATA_URL.match(source):
            source = await fetch(source.strip(), self._media, self._limits)
        # An attached engine may come back with other settings for its processor.
        key = self._engine.status().restarts, await asyncio.to_thread(_hash, source)
        if (expanded := self._kept.get(key)) is None:
            file = await self._workers.do(Picture(source))
            try:
                async with asyncio.timeout(self._limits.stall_timeout_s):
                    expanded = self._kept[key] = _Expanded(file, await self._engine.expand(file))
            except TimeoutError:
                raise EngineStalled("The engine did not read an image in time (--stall-timeout-s)") from None
        return expanded


def _hash(source: str | bytes) -> bytes:
    return hashlib.sha256(source.encode() if isinstance(source, str) else source).digest()


def _naming(picture: Picture, error: RequestError) -> RequestError:
    return type(error)(f"{picture.param}: {error.message}.", picture.param)
