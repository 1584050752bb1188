"""Builds `kernels.c` for this CPU, keeps the result for the next start, and declares its types."""

import ctypes
import enum
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_float, c_long, c_void_p
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from wholeturn.engines.local.models import machine

logger = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_suffix(".c")


class BuildFailed(Exception):
    """The C kernels could not be compiled or loaded."""


class WeightFormat(enum.IntEnum):
    """How a matrix's numbers are stored."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT16 = 3
    INT8 = 4
    BYTES = 5
    INT4 = 6


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    """A packed matrix. This and the next three mirror the structs of `kernels.c`."""

    _fields_ = (
        _fields(c_void_p, "lines bias") + _fields(c_long, "inputs outputs format") + _fields(c_float, "gain")
    )


class Layer(Structure):
    """One decoder layer's matrices and norms."""

    _fields_ = (
        _fields(Matrix, "qkv out gate_up down")
        + _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm cache")
        + _fields(c_long, "rotates")
    )


class Decoder(Structure):
    """The whole model's layers and sizes."""

    _fields_ = (
        _fields(POINTER(Layer), "layers")
        + _fields(c_void_p, "final_norm")
        + _fields(c_long, "layer_count width heads kv_heads head_size threads")
        + _fields(c_float, "epsilon attention_scale")
    )


class Batch(Structure):
    """The inputs and buffers of one step."""

    _fields_ = _fields(c_long, "tokens tiles longest kept") + _fields(
        c_void_p,
        "positions tables blocks tile_starts kept_tokens cosines sines state normed "
        "qkv queries attended gated scores rounded",
    )


def build(cache: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """`cache` is the precision of keys and values: float32 or bfloat16."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        *("-O2", native, "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"),
        *(f"-DCACHE={cache.upper()}", *flags),
    ]
    sources = [file.read_bytes() for file in sorted(_SOURCE.parent.glob("*.[ch]"))]
    # The folder may be shared between machines, so the name says all that the result depends on.
    name = hashlib.sha256(repr((command, sources, machine.identity())).encode()).hexdigest()[:32] + ".so"
    try:
        library = _load(command, cached_assets_path("wholeturn", "kernels") / name)
    except OSError as error:
        logger.debug("the kernels cannot be kept for the next start: %s", error)
        try:
            with tempfile.TemporaryDirectory(prefix="wholeturn-") as folder:
                library = _load(command, Path(folder) / name)
        except OSError as error:
            raise BuildFailed(str(error)) from error
    matrix = POINTER(Matrix)
    product = [matrix, c_void_p, c_long, c_void_p, c_void_p]
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (library.panel_size, c_long, []),
        (library.tile_rows, c_long, []),
        (library.sixteen_bits, c_long, []),
        (library.eight_bits, c_long, []),
        (library.panel_bytes, c_long, [c_long, c_long]),
        (library.rounded_words, c_long, [c_long, c_long]),
        (library.pack, None, [matrix, c_void_p, c_long, c_long, c_long, c_long]),
        (library.forward, None, [POINTER(Decoder), POINTER(Batch)]),
        (library.project, None, [*product, c_long]),
        (library.project_panels, None, [*product, c_void_p, c_long]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return library


def _load(command: list[str], target: Path) -> ctypes.CDLL:
    if not target.exists():
        logger.info("compiling the kernels for this CPU")
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            built = Path(folder) / target.name
            try:
                subprocess.run([*command, _SOURCE, "-o", built, "-lm"], check=True, capture_output=True)
            except subprocess.CalledProcessError as error:
                raise BuildFailed(error.stderr.decode(errors="replace").strip()[:300]) from error
            built.replace(target)  # whole or not at all, since another server may be starting too
    return ctypes.CDLL(str(target))
