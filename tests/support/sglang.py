"""The official SGLang in its own interpreter, with the rig in tests/rig/sglang."""

from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-sglang/bin/python"
needs_sglang = pytest.mark.skipif(not PYTHON.exists(), reason="run scripts/setup-sglang first")

# With SGLANG_HOST_IP set, SGLang does not look for its address by opening a socket to the outside.
_ENVIRONMENT = {
    "PYTHONPATH": ROOT / "tests/rig/sglang",
    "PYTHONDONTWRITEBYTECODE": "",  # the set-up compiles nothing, so the first start must
    "SGLANG_USE_CPU_ENGINE": 1,
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": 1,
    "TORCHDYNAMO_DISABLE": 1,
    "DO_NOT_TRACK": 1,
    "HF_HUB_OFFLINE": 1,
}
_FLAGS = (
    "--device cpu --dtype float32 --host 127.0.0.1 --attention-backend torch_native "
    "--sampling-backend pytorch "
    "--grammar-backend llguidance --disable-overlap-schedule --skip-server-warmup --enable-metrics"
)


@dataclass(frozen=True)
class Server:
    model: str
    port: int
    flags: tuple = ("--context-length", "2048", "--max-total-tokens", "8192")

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def command(self):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(self.model, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])
        words = ["env", *(f"{name}={value}" for name, value in _ENVIRONMENT.items()), PYTHON]
        words += ["-m", "sglang.launch_server", "--model-path", folder, "--port", self.port]
        return [*words, *_FLAGS.split(), *self.flags]
