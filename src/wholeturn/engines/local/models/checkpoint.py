"""A model's configuration and safetensors files, mapped into memory. Needs neither torch nor transformers.

The safetensors library gives numpy no bfloat16, and cannot let go of the pages that were read.
"""

import json
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from wholeturn.core.source import ModelSource
from wholeturn.engines.local.models.matrices import Stored

_TYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_LENGTH_BYTES = 8


@dataclass(frozen=True, slots=True)
class Weights:
    """A checkpoint's tensors by name, read where they lie."""

    tensors: Mapping[str, Stored]
    forget: Callable[[], None]  # lets the pages that were read leave memory; they can be read again


def read_config(source: ModelSource) -> dict[str, Any]:
    file = _find(source, "config.json")
    return dict(json.loads(file.read_bytes())) if file else {}


def weight_files(source: ModelSource) -> list[Path]:
    """There are none if the model is stored in another way."""
    files = [_find(source, "model.safetensors")]
    if files == [None] and (index := _find(source, "model.safetensors.index.json")):
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [_find(source, name) for name in sorted(names)]
    return list(filter(None, files))


def map_weights(files: Sequence[Path]) -> Weights:
    tensors, maps = {}, []
    for file in files:
        with file.open("rb") as stream:
            maps.append(memory := mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        start = _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES], "little")
        if start > len(memory):
            raise ValueError(f"{file.name} is cut short, or is not a safetensors file")
        for name, entry in json.loads(memory[_LENGTH_BYTES:start]).items():
            if kind := _TYPES.get(entry.get("dtype")):
                first, end = (start + offset for offset in entry["data_offsets"])
                if end > len(memory):
                    raise ValueError(f"{file.name} is cut short")
                tensors[name] = np.frombuffer(memoryview(memory)[first:end], kind).reshape(entry["shape"])

    def forget() -> None:
        for memory in maps:
            memory.madvise(mmap.MADV_DONTNEED)

    return Weights(tensors, forget)


def _find(source: ModelSource, name: str) -> Path | None:
    if (folder := Path(source.model).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    try:
        return Path(
            hf_hub_download(source.model, name, revision=source.revision, cache_dir=source.download_dir)
        )
    except EntryNotFoundError:
        return None
