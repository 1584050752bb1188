"""Starts one server on loopback, and watches the memory of all its processes."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass

import httpx
import psutil

THREADS = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else psutil.cpu_count(logical=False)
SLOT_TOKENS = 2560  # the longest request of any workload fits


@dataclass
class Server:
    url: str
    pid: int = 0
    startup_s: float = 0.0
    peak_bytes: int = 0  # of all its processes; a page that they share counts once, where the system can tell

    def cpu_s(self):
        """Of all its processes, those that have ended included."""
        root, total_s = psutil.Process(self.pid), 0.0
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total_s += sum(member.cpu_times()[:4])
        return total_s


def wholeturn(model, *flags, source=None):
    """`source` is a folder with another version of the package."""
    environment = {"PYTHONPATH": source} if source else {}
    return _running([sys.executable, "-m", "wholeturn", "serve", model, *flags], **environment)


def llama_cpp(binary, gguf, clients, *flags):
    sizes = ["--parallel", clients, "--ctx-size", clients * SLOT_TOKENS, "--threads", THREADS]
    return _running([binary, "--model", gguf, *sizes, *flags])


def cpu_of_others_s():
    """CPU time that went to neither this benchmark nor its server. Much of it spoils a measurement."""
    machine, us = psutil.cpu_times(), [psutil.Process(), *psutil.Process().children(recursive=True)]
    return machine.user + machine.nice + machine.system - sum(sum(member.cpu_times()[:2]) for member in us)


@contextlib.contextmanager
def _running(command, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server, started_s, stopping = Server(f"http://127.0.0.1:{port}"), time.perf_counter(), threading.Event()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"OMP_NUM_THREADS": str(THREADS)} | environment,
            stdout=log,
            stderr=log,
        )
        server.pid = process.pid
        watcher = threading.Thread(target=_watch, args=(psutil.Process(process.pid), server, stopping))
        watcher.start()
        try:
            while not _is_healthy(server.url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            server.startup_s = time.perf_counter() - started_s
            yield server
        finally:
            stopping.set()
            watcher.join()
            process.terminate()
            process.wait()


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", verify=False).status_code == 200  # loading certificates is slow
    except httpx.TransportError:
        return False


def _watch(root, server, stopping):
    while not stopping.wait(1):
        with contextlib.suppress(psutil.Error):
            sizes = [member.memory_full_info() for member in (root, *root.children(recursive=True))]
            server.peak_bytes = max(server.peak_bytes, sum(getattr(size, "pss", size.rss) for size in sizes))
