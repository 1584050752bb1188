"""What the two ways of loading a model have in common."""

from dataclasses import dataclass
from typing import Protocol

from wholeturn.core.errors import SetupError
from wholeturn.engines.local.network import Network, Vision
from wholeturn.engines.local.options import DTYPES, LocalOptions

KERNEL_DTYPES = ("float32", "bfloat16")


class SizedNetwork(Network, Protocol):
    """A network whose KV cache is yet to be allocated."""

    @property
    def token_bytes(self) -> int: ...

    def allocate(self, block_count: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Loaded:
    """A network with its weights, and what loading learned of the model and the device."""

    network: SizedNetwork
    vision: Vision
    stated_context: int | None
    dtype: str
    device: str = "cpu"
    free_device_bytes: int | None = None  # where the device has memory of its own


def cpu_dtype(options: LocalOptions, stored: str | None) -> str:
    """float16 is slow on a CPU, and bfloat16 would lose some of its bits."""
    return DTYPES.get(options.dtype) or ("bfloat16" if stored == "bfloat16" else "float32")


def check_context(options: LocalOptions, stated: int | None) -> None:
    if stated and (options.max_model_len or 0) > stated:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is more than this model's limit of {stated}"
        )
