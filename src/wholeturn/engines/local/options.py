"""The embedded engine's settings. Each field is a flag, under vLLM's name where it has one."""

from dataclasses import dataclass
from typing import Any

from wholeturn.core.errors import SetupError
from wholeturn.core.fields import described
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource

DTYPES = {
    "float32": "float32",
    "float": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
}


@dataclass(frozen=True, slots=True)
class LocalOptions:
    """The flags of the embedded engine."""

    max_model_len: int | None = described(
        None, "tokens of prompt and output together; by default the model's limit, as far as memory allows"
    )
    max_num_seqs: int = described(32, "sequences that generate at once")
    max_num_batched_tokens: int = described(256, "tokens in one step; longer prompts are read in chunks")
    dtype: str = described("auto", "precision of weights and KV cache: auto, float32, bfloat16 or float16")
    quantization: str | None = described(
        None, "int8 or int4: round the weights to so many bits while loading"
    )
    kv_cache_memory_bytes: int | None = described(None, "size of the KV cache; by default chosen to fit")
    weight_cache_bytes: int = described(
        8 << 30, "disk for packed weights, which speed up a start; 0 keeps none"
    )
    enable_prefix_caching: bool = described(True, "reuse the work done on a prompt's beginning")
    drafts: bool = described(True, "guess tokens from the prompt and the schema; output is unchanged")
    model_impl: str = described("auto", "auto, or transformers to leave out the native CPU kernels")
    mm_processor_kwargs: dict[str, Any] | None = described(None, "settings of the image processor, as JSON")
    seed: int | None = described(None, "seeds the requests that bring no seed of their own")
    device: str = described("auto", "auto, cpu, cuda or mps; auto takes a GPU if there is one")

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise SetupError(f"{_flag(name)} must be at least 1, not {value}")
        choices = {
            "dtype": ["auto", *DTYPES],
            "quantization": ["int8", "int4"],
            "device": ["auto", "cpu", "cuda", "mps"],
            "model_impl": ["auto", "transformers"],
        }
        for name, known in choices.items():
            if (value := getattr(self, name)) is not None and value not in known:
                raise SetupError(
                    f"the embedded engine's {_flag(name)} takes {', '.join(known)}; not {value!r}"
                )


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """All that the child process needs in order to load the model."""

    source: ModelSource
    options: LocalOptions
    limits: Limits
    log_level: int


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
