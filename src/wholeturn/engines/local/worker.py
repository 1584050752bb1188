"""The child's side: load the model, then turn the scheduler until the parent goes away."""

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
from wholeturn.core.job import Step
from wholeturn.engines.local import messages
from wholeturn.engines.local.encoder_cache import EncoderCache
from wholeturn.engines.local.messages import Abort, Add, Expand, Load, Report, Update
from wholeturn.engines.local.models.load import load_network
from wholeturn.engines.local.scheduler import Scheduler, Threads, typed
from wholeturn.grammar.guide import Compiler

_HEARTBEAT_S = 1.0
# A thread cannot be stopped, so one whose job has timed out stays busy until llguidance's fuel runs out.
_SPARE_THREADS = 64


def serve(parent: socket.socket) -> NoReturn:
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(parent, inbox), daemon=True).start()
    load: Load = inbox.get()
    logs.request_id.set("engine")
    logs.configure(logging.getLevelName(load.log_level))
    options, limits = load.options, load.limits
    executor = ThreadPoolExecutor(options.max_num_seqs + _SPARE_THREADS, "grammar")
    compiler = executor.submit(lambda: Compiler(inbox.get(), limits.grammar_cache_entries))
    gc.disable()  # collections are a fifth of the time that importing torch and transformers takes
    try:
        network, max_model_len, vision = load_network(load.source, options)
    except SetupError as error:
        compiler.result()  # a parent that is still writing to us would lose our last words
        parent.sendall(messages.frame(SetupError(str(error))))
        os._exit(1)
    threads = Threads(executor, time.monotonic)
    encoder_cache = EncoderCache(vision, limits.image_cache_bytes)
    scheduler = Scheduler(network, compiler.result(), threads, options, limits, max_model_len, encoder_cache)
    heap.settle()
    gc.enable()
    try:
        parent.sendall(messages.frame(max_model_len))
        _turn(scheduler, encoder_cache, inbox, parent)
    except ConnectionError:
        os._exit(0)
    except BaseException:
        logging.getLogger(__name__).exception("the engine's loop failed")
        os._exit(1)  # without waiting for grammar threads


def _listen(parent: socket.socket, inbox: queue.SimpleQueue[Any]) -> NoReturn:
    """However the parent ends, its socket closes, and so this process never outlives it."""
    try:
        stream = parent.makefile("rb")
        while True:
            inbox.put(messages.read(stream))
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        logging.getLogger(__name__).exception("cannot read the parent's message")
        os._exit(1)


def _turn(
    scheduler: Scheduler, encoder_cache: EncoderCache, inbox: queue.SimpleQueue[Any], parent: socket.socket
) -> NoReturn:
    last_beat_s = time.monotonic()
    while True:
        orders = [] if scheduler.jobs else [inbox.get()]
        orders += [inbox.get() for _ in range(inbox.qsize())]
        for order in orders:
            match order:
                case Add(key, job):
                    scheduler.add(key, job)
                case Expand(key, image):
                    encoder_cache.expand(image).add_done_callback(partial(_post_expansion, inbox, key))
                case Abort(key):
                    scheduler.abort(key)
        updates = [order for order in orders if isinstance(order, Update)] + scheduler.step()
        if heartbeat := time.monotonic() - last_beat_s >= _HEARTBEAT_S:
            last_beat_s = time.monotonic()
        if updates or orders or heartbeat:
            report = Report(updates, scheduler.jobs, scheduler.kv_usage, scheduler.counters, heartbeat)
            parent.sendall(messages.frame(report))


def _post_expansion(inbox: queue.SimpleQueue[Any], key: int, expansion: Future[tuple[int, ...]]) -> None:
    """Through the inbox, which wakes the loop: it alone writes to the parent."""
    try:
        inbox.put(Update(key, Step(expansion.result()), done=True))
    except Exception as error:
        inbox.put(Update(key, None, done=True, error=typed(error, "for an image")))
