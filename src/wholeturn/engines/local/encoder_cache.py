"""Work on images, which takes far longer than a step and so runs beside the scheduler."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

from cachetools import LRUCache

from wholeturn.core import heap
from wholeturn.core.errors import RequestError
from wholeturn.core.job import ImageFile
from wholeturn.engines.local.network import Features, Vision


class EncoderCache:
    """Runs the vision encoder on threads, and keeps its results by the image's digest."""

    def __init__(self, vision: Vision, cache_bytes: int) -> None:
        self._vision = vision
        self._expanding = ThreadPoolExecutor(1, "expand")
        # One at a time bounds the memory, and lets a twin find the first one's result in the cache.
        self._encoding = ThreadPoolExecutor(1, "encode")
        self._kept: LRUCache[bytes, Features] = LRUCache(
            cache_bytes, lambda features: min(features.size_bytes, cache_bytes)
        )
        self._lock = threading.Lock()

    def expand(self, file: ImageFile) -> Future[tuple[int, ...]]:
        return self._expanding.submit(self._vision.expand, file.data)

    def encode(self, file: ImageFile) -> Future[Features]:
        if (features := self._find(file)) is None:
            return self._encoding.submit(self._encode, file)
        known: Future[Features] = Future()
        known.set_result(features)
        return known

    def _encode(self, file: ImageFile) -> Features:
        if (features := self._find(file)) is None:
            features = self._vision.encode(file.data)
            heap.release()
            with self._lock:
                self._kept[file.digest] = features
        return features

    def _find(self, file: ImageFile) -> Features | None:
        with self._lock:
            return self._kept.get(file.digest)


class NoVision:
    """The `Vision` of a model that takes no images: it refuses each, with the reason."""

    def __init__(self, reason: str) -> None:
        self._reason = f"the embedded engine cannot show images to this model: {reason}"

    def expand(self, file: bytes) -> NoReturn:
        raise RequestError(self._reason)

    encode = expand
