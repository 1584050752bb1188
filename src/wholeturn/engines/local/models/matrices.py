"""Weights in the layout of `matrices.h`, and products with them. Needs no torch."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wholeturn.core.limits import MIB
from wholeturn.engines.local.models.kernels import Matrix, WeightFormat
from wholeturn.engines.local.network import TokenIds

Stored = NDArray[Any]  # of float32, float16, or uint16 that holds bfloat16
Floats = NDArray[np.float32]
Role = Literal["head", "qkv", "other"]

_SOURCES = {"float32": WeightFormat.FLOAT32, "float16": WeightFormat.FLOAT16, "uint16": WeightFormat.BFLOAT16}
_CACHE_LINE_BYTES = 64
_ARENA_BYTES = 256 * MIB
_PIECE_BYTES = 16 * MIB  # of original weights, which are in memory only while they are being packed


def widened(values: Stored) -> Floats:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def zeros(size_bytes: int) -> NDArray[np.uint8]:
    """Aligned, and taking no memory until written. numpy asks for huge pages, which torch does not."""
    memory = np.zeros(size_bytes + _CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][:size_bytes]


class Matrices:
    """Packs matrices end to end, keeps them alive, and multiplies by them, for one caller at a time."""

    def __init__(
        self, kernels: ctypes.CDLL, precision: str, threads: int, saved: NDArray[np.uint8] | None = None
    ) -> None:
        """`precision` is float32, bfloat16, int8 or int4. `saved` is an earlier start's `packed`."""
        self.packed: list[NDArray[np.uint8]] = []  # each matrix, in the order of packing
        self.has_packed = False  # some were not in `saved`
        self.kernels = kernels
        self.threads = threads
        self.panel: int = kernels.panel_size()
        self._format = kernels.sixteen_bits() if precision == "bfloat16" else WeightFormat[precision.upper()]
        self._kept: list[NDArray[Any]] = []
        self._free = zeros(0) if saved is None else saved
        self._rounded = zeros(0)

    def vector(self, values: Stored | None) -> int | None:
        if values is None:
            return None
        self._kept.append(widened(values))
        return self._kept[-1].ctypes.data

    def pack(
        self,
        weights: Sequence[Stored],
        biases: Sequence[Stored] = (),
        *,
        forget: Callable[[], None],
        gated: bool = False,
        gain: float = 1.0,
        role: Role = "other",
    ) -> Matrix:
        """Fuse layers that share an input: end to end, or if `gated`, halves alternating by half a panel.

        `forget` is called whenever the pages of the original weights that were read may leave memory.
        """
        if len({weight.dtype for weight in weights}) > 1:
            weights = [widened(weight) for weight in weights]
        weights = [np.ascontiguousarray(weight) for weight in weights]
        rows = np.concatenate([w.ctypes.data + np.arange(len(w)) * w[0].nbytes for w in weights])
        order = np.arange(len(rows))
        if gated:
            order = order.reshape(2, -1, self.panel // 2).swapaxes(0, 1).ravel()
        order = np.pad(order, (0, -len(order) % self.panel), "edge")
        rows, inputs, panels = rows[order].astype(np.uintp), weights[0].shape[1], len(order) // self.panel
        bias = self.vector(np.concatenate([widened(each) for each in biases])[order]) if biases else None
        format = self._format_for(role)
        lines = self._take(panels * self.kernels.panel_bytes(format, inputs))
        matrix = Matrix(lines, bias, inputs, len(order), format, gain)
        if not self.has_packed:
            return matrix
        source, piece = (
            _SOURCES[weights[0].dtype.name],
            _PIECE_BYTES // (self.panel * weights[0][0].nbytes) + 1,
        )
        for first in range(0, panels, piece):
            self.kernels.pack(
                matrix, rows.ctypes.data, source, first, min(first + piece, panels), self.threads
            )
            forget()
        return matrix

    def _format_for(self, role: Role) -> int:
        """Errors in the head go straight into the choice of a token, and those in keys last."""
        if self._format == WeightFormat.INT8 and role == "other":
            return int(self.kernels.eight_bits())
        return WeightFormat.INT8 if role == "head" and self._format == WeightFormat.INT4 else self._format

    def rounded(self, rows: int, inputs: int) -> int:
        """The address of scratch memory for so many inputs."""
        if (size_bytes := 4 * self.kernels.rounded_words(rows, inputs)) > len(self._rounded):
            self._rounded = zeros(2 * size_bytes)
        return self._rounded.ctypes.data

    def project(self, matrix: Matrix, states: Floats) -> Floats:
        """The result has whole panels, and so may have more columns than the layer had outputs."""
        result = np.empty((len(states), matrix.outputs), np.float32)
        self.kernels.project(*self._product(matrix, states, result), self.threads)
        return result

    def project_some(self, matrix: Matrix, states: Floats, ids: TokenIds) -> Floats:
        assert ids[0] >= 0 and ids[-1] < matrix.outputs
        panels, places = np.unique(ids // self.panel, return_inverse=True)
        result = np.empty((len(states), len(panels), self.panel), np.float32)
        self.kernels.project_panels(*self._product(matrix, states, result), panels.ctypes.data, len(panels))
        return result[:, places, ids % self.panel]

    def _product(self, matrix: Matrix, states: Floats, result: Floats) -> tuple[Any, ...]:
        assert states.flags.c_contiguous and states.dtype == np.float32 and states.shape[1] == matrix.inputs
        return matrix, states.ctypes.data, len(states), result.ctypes.data, self.rounded(*states.shape)

    def _take(self, size_bytes: int) -> int:
        size_bytes += -size_bytes % _CACHE_LINE_BYTES
        if size_bytes > len(self._free):
            self._free, self.has_packed = zeros(max(size_bytes, _ARENA_BYTES)), True
        self.packed.append(self._free[:size_bytes])
        self._free = self._free[size_bytes:]
        return self.packed[-1].ctypes.data
