"""Takes a chat's images from URLs to their places in the prompt.

Each is fetched, decoded in a worker, and expanded by the engine, which alone knows how many tokens it
becomes. A client sends its images again at each turn, so the result is kept, by the hash of the bytes.
"""

import asyncio
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from cachetools import LRUCache

from wholeturn.conversation.images import just_attached, with_images
from wholeturn.core.errors import EngineStalled, RequestError
from wholeturn.core.job import ImageFile, PlacedImage
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.core.request import Chat, ImageInput
from wholeturn.core.tenancy import in_tenant_thread
from wholeturn.planning.prompt import Prompt
from wholeturn.service.fair_queue import FairQueue
from wholeturn.service.pool import Pool
from wholeturn.service.tasks import DecodeTask, Workers

_AT_ONCE = 4  # of one request's images, so that those of others get their turn
_EXPANDING = 8  # images that the engines are given at once, since they take them in order of arrival
_DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _Expanded:
    file: ImageFile
    tokens: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return len(self.file.data) + 8 * len(self.tokens)


@dataclass(frozen=True, slots=True)
class PreparedImages:
    """A chat whose images are ready. Each has its digest for a source, so it travels light."""

    chat: Chat
    _images: Mapping[str | bytes, _Expanded]
    _warnings: tuple[str, ...]

    def expand(self, prompt: Prompt, placeholder: int) -> Prompt:
        """`prompt`, which was made from `chat`, with each placeholder replaced by its image's tokens."""
        if (places := prompt.tokens.count(placeholder)) != len(prompt.unplaced):
            raise RequestError(
                f"The model's chat template has places for {places} of these {len(prompt.unplaced)} images",
                "messages",
            )
        tokens: list[int] = []
        placed, read = [], 0
        for image in prompt.unplaced:
            expanded, at = self._images[image.source], prompt.tokens.index(placeholder, read)
            tokens += prompt.tokens[read:at]
            placed.append(
                PlacedImage(expanded.file, len(tokens), len(tokens) + len(expanded.tokens), placeholder)
            )
            tokens += expanded.tokens
            read = at + 1
        return replace(
            prompt,
            tokens=(*tokens, *prompt.tokens[read:]),
            warnings=self._warnings + prompt.warnings,
            unplaced=(),
            images=tuple(placed),
        )


class ImageProcessor:
    """Fetches, decodes and expands a chat's images, with a cache."""

    def __init__(self, pool: Pool, workers: Workers, media: MediaOptions, limits: Limits) -> None:
        self._pool = pool
        self._workers = workers
        self._media = media
        self._limits = limits
        self._expanding = FairQueue(_EXPANDING)
        self._kept: LRUCache[tuple[int, bytes], _Expanded] = LRUCache(
            limits.image_cache_bytes, lambda kept: min(kept.size_bytes, limits.image_cache_bytes)
        )

    async def prepare(self, chat: Chat, tenant: str) -> PreparedImages:
        """Past a limit it is the oldest images that give way, so that a long session can go on."""
        new, most = just_attached(chat), self._media.max_images
        too_many = f"the request is over the limit of {most} images (--limit-mm-per-prompt)"
        if not most:
            too_many = "this server takes no images (--language-model-only, --limit-mm-per-prompt)"
        if len(new) > most:
            raise _naming(new[most], RequestError(too_many))
        every = [image for message in chat.messages for image in message.images]
        wanted = list({id(image): image for image in (*new, *reversed(every))}.values())[:most]
        outcomes = await self._prepare_all(wanted, len(new), tenant)
        ready: dict[str | bytes, _Expanded] = {}

        def prepared(image: ImageInput) -> ImageInput:
            outcome = outcomes.get(id(image)) or RequestError(too_many)
            if isinstance(outcome, RequestError):
                raise _naming(image, outcome)
            ready[outcome.file.digest] = outcome
            return ImageInput(outcome.file.digest, image.param)

        warnings: list[str] = []
        return PreparedImages(with_images(chat, prepared, warnings), ready, tuple(warnings))

    async def _prepare_all(
        self, images: list[ImageInput], needed: int, tenant: str
    ) -> dict[int, _Expanded | RequestError]:
        """By each image's identity. The first `needed` must not fail."""
        outcomes: dict[int, _Expanded | RequestError] = {}
        left_bytes = self._limits.image_cache_bytes
        too_large = RequestError(f"the request's images take over {left_bytes:,} bytes (--image-cache-bytes)")
        queue = enumerate(images)

        async def work() -> None:
            nonlocal left_bytes
            for rank, image in queue:
                try:
                    expanded = await self._prepare(image, tenant) if left_bytes >= 0 else None
                    left_bytes -= expanded.size_bytes if expanded else 0
                    outcome = outcomes[id(image)] = expanded if expanded and left_bytes >= 0 else too_large
                except RequestError as error:
                    outcome = outcomes[id(image)] = error
                if rank < needed and isinstance(outcome, RequestError):
                    raise _naming(image, outcome)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in images[:_AT_ONCE]:
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return outcomes

    async def _prepare(self, image: ImageInput, tenant: str) -> _Expanded:
        source = image.source
        if isinstance(source, str) and not _DATA_URL.match(source):
            from wholeturn.images.fetching import fetch  # aiohttp takes a tenth of a second to import

            source = await fetch(source.strip(), self._media, self._limits)
        # An attached engine may come back with other settings for its processor.
        key = self._pool.restarts, await in_tenant_thread(lambda: _hash(source, tenant))
        if (expanded := self._kept.get(key)) is None:
            file = await self._workers.do(DecodeTask(source), tenant)
            file = replace(file, digest=_hash(file.digest, tenant))
            try:
                async with self._expanding.place(tenant):
                    expanded = self._kept[key] = _Expanded(file, await self._pool.expand(file))
            except TimeoutError:
                raise EngineStalled("The engine did not read an image in time (--stall-timeout-s)") from None
        return expanded


def _hash(source: str | bytes, tenant: str) -> bytes:
    """Keyed, so that no cache shows one tenant which images another has sent."""
    return hmac.digest(tenant.encode(), source.encode() if isinstance(source, str) else source, "sha256")


def _naming(image: ImageInput, error: RequestError) -> RequestError:
    return type(error)(f"{image.param}: {error.message}.", image.param)
