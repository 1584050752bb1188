"""Builds `kernels.c` for this CPU, and declares its types.

The build takes about a second, so it is not cached: nothing can be stale, or made for another machine.
"""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_float, c_long, c_void_p
from pathlib import Path
from typing import Any


class BuildFailed(Exception):
    pass


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields(c_void_p, "lines scale bias") + _fields(c_long, "inputs outputs")


class Layer(Structure):
    _fields_ = _fields(Matrix, "qkv out gate_up down") + _fields(
        c_void_p, "attention_norm mlp_norm query_norm key_norm cache"
    )


class Decoder(Structure):
    _fields_ = (
        _fields(POINTER(Layer), "layers")
        + _fields(c_void_p, "final_norm")
        + _fields(c_long, "layer_count width heads kv_heads head_size threads")
        + _fields(c_float, "epsilon")
    )


class Batch(Structure):
    _fields_ = _fields(c_long, "tokens tiles longest kept") + _fields(
        c_void_p,
        "positions tables blocks tile_starts kept_tokens cosines sines state normed "
        "qkv queries attended gated scores",
    )


def build(weights: str, cache: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """`weights` is float32, bfloat16 or int8; `cache` is one of the first two."""
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    with tempfile.TemporaryDirectory(prefix="wholeturn-") as folder:
        target = Path(folder) / "kernels.so"
        command = [
            *shlex.split(os.environ.get("CC", "cc")),
            *("-O2", native, "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", *flags),
            *(f"-DWEIGHTS={weights.upper()}", f"-DCACHE={cache.upper()}"),
            *(str(Path(__file__).with_suffix(".c")), "-o", str(target), "-lm"),
        ]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
            library = ctypes.CDLL(str(target))
        except subprocess.CalledProcessError as error:
            raise BuildFailed(error.stderr.strip()[:300]) from error
        except OSError as error:
            raise BuildFailed(str(error)) from error
    model, matrix = POINTER(Decoder), POINTER(Matrix)
    signatures: list[tuple[Any, Any, list[Any]]] = [
        (library.panel_size, c_long, []),
        (library.tile_rows, c_long, []),
        (library.is_paired, c_long, []),
        (library.forward, None, [model, POINTER(Batch)]),
        (library.project, None, [model, matrix, c_void_p, c_long, c_void_p]),
        (library.project_panels, None, [matrix, c_void_p, c_void_p, c_long, c_void_p]),
    ]
    for function, result, arguments in signatures:
        function.restype, function.argtypes = result, arguments
    return library
