"""The child's side: load the model, then run the scheduler until the parent goes away."""

import gc
import logging
import os
import queue
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

from wholeturn.core import heap, logs
from wholeturn.core.errors import SetupError
from wholeturn.core.link import CallAnswer, frame, read_message
from wholeturn.engines.local import metrics
from wholeturn.engines.local.encoder_cache import EncoderCache
from wholeturn.engines.local.models.load import load_network
from wholeturn.engines.local.models.native import NativeNetwork
from wholeturn.engines.local.options import EngineConfig
from wholeturn.engines.local.scheduler import Scheduler, Threads, typed
from wholeturn.grammar.guide import Compiler

logger = logging.getLogger(__name__)

# A thread cannot be stopped, so one whose job has timed out stays busy until llguidance's fuel runs out.
_SPARE_THREADS = 64


class EngineCore:
    """Serves the parent's calls. One thread reads them, and the main thread runs the model."""

    def __init__(self, parent: socket.socket) -> None:
        self._parent = parent
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._load(self._inbox.get())
            while True:
                self._step()
        except ConnectionError:
            os._exit(0)
        except BaseException:
            logger.exception("the engine failed")
            os._exit(1)  # without waiting for grammar threads

    def _load(self, config: EngineConfig) -> None:
        logs.request_id.set("engine")
        logs.configure(logging.getLevelName(config.log_level))
        options, limits = config.options, config.limits
        executor = ThreadPoolExecutor(options.max_num_seqs + _SPARE_THREADS, "grammar")
        compiler = executor.submit(lambda: Compiler(self._inbox.get(), limits.grammar_cache_entries))
        gc.disable()  # collections are a fifth of the time that importing torch and transformers takes
        try:
            network, max_model_len, vision = load_network(config.source, options)
        except SetupError as error:
            compiler.result()  # a parent that is still writing to us would lose our last words
            self._send(SetupError(str(error)))
            os._exit(1)
        self._model = config.source.model
        self._encoder_cache = EncoderCache(vision, limits.image_cache_bytes)
        threads = Threads(executor, time.monotonic)
        spares = isinstance(network, NativeNetwork) and options.kv_cache_memory_bytes is None
        self._scheduler = Scheduler(
            network, compiler.result(), threads, options, limits, max_model_len, self._encoder_cache, spares
        )
        heap.settle()
        gc.enable()
        self._send(max_model_len)

    def _listen(self) -> NoReturn:
        """However the parent ends, its socket closes, and so this process never outlives it."""
        try:
            stream = self._parent.makefile("rb")
            while True:
                match read_message(stream):
                    case (number, "metrics", ()):
                        scheduler = self._scheduler
                        page = metrics.render(
                            self._model, *scheduler.load, scheduler.kv_usage, scheduler.counters
                        )
                        self._send(_result(number, page))
                    case (number, "expand", (image,)):
                        self._encoder_cache.expand(image).add_done_callback(partial(self._expanded, number))
                    case message:
                        self._inbox.put(message)
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException:
            logger.exception("cannot read the parent's message")
            os._exit(1)

    def _step(self) -> None:
        scheduler, answers = self._scheduler, list[CallAnswer]()
        calls = [] if scheduler.jobs else [self._inbox.get()]
        for number, name, arguments in calls + [self._inbox.get() for _ in range(self._inbox.qsize())]:
            if name == "generate":
                scheduler.add(number, *arguments)
            elif name == "is_working":
                answers += _result(number, True)
            else:
                scheduler.abort(number)
        for update in scheduler.step():
            if update.step:
                answers.append((update.key, "item", update.step))
            if update.done:
                answers.append((update.key, "error" if update.error else "end", update.error))
        if answers:
            self._send(answers)

    def _expanded(self, number: int, expansion: Future[tuple[int, ...]]) -> None:
        try:
            self._send(_result(number, expansion.result()))
        except Exception as error:
            self._send([(number, "error", typed(error, "for an image"))])

    def _send(self, message: object) -> None:
        with self._sending:
            self._parent.sendall(frame(message))


def _result(number: int, value: object) -> list[CallAnswer]:
    return [(number, "item", value), (number, "end", None)]
