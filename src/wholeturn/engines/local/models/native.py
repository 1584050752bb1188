"""Llama-shaped models on a CPU, run by `kernels.c`. Needs torch only for images.

For a small model much of a step in torch is Python and dispatch. Here a step is one call.
"""

from collections.abc import Sequence

import numpy as np

from wholeturn.engines.local.models.checkpoint import Weights
from wholeturn.engines.local.models.kernels import Batch, Decoder, Layer
from wholeturn.engines.local.models.matrices import Matrices, widened, zeros
from wholeturn.engines.local.models.model_config import (
    EMBEDDINGS,
    FINAL_NORM,
    HEAD,
    LayerWeights,
    ModelConfig,
    UnsupportedByKernels,
    find_layers,
)
from wholeturn.engines.local.models.progress import shown
from wholeturn.engines.local.network import ImageSpan, Logits, Span

_FEW_TOKENS = 32


class NativeNetwork:
    """A `Network` that runs wholly in the C kernels. It copies all weights but the embeddings."""

    paged = True

    def __init__(self, spec: ModelConfig, weights: Weights, matrices: Matrices, cache_dtype: str) -> None:
        if any(size % matrices.panel for size in (spec.width, spec.mlp_width, spec.head_size)):
            raise UnsupportedByKernels(f"its sizes are not multiples of {matrices.panel}")
        tensors, layers = weights.tensors, find_layers(spec, weights.tensors)
        self.block_tokens = matrices.panel
        self.block_count = 0
        self.token_bytes = (
            2 * len(layers) * spec.kv_heads * spec.head_size * (4 if cache_dtype == "float32" else 2)
        )
        self._spec = spec
        self._matrices = matrices
        self._forget = weights.forget
        self._tile_rows: int = matrices.kernels.tile_rows()
        self._layers = (Layer * len(layers))(*map(self._pack, shown(layers), spec.rotates))
        self._embeddings = tensors[EMBEDDINGS]
        self._head = matrices.pack(
            [tensors.get(HEAD, self._embeddings)], forget=self._forget, gain=spec.logit_gain, role="head"
        )
        self._model = Decoder(
            self._layers,
            matrices.vector(tensors[FINAL_NORM]),
            *(len(layers), spec.width, spec.heads, spec.kv_heads, spec.head_size, matrices.threads),
            *(spec.epsilon, spec.attention_scale),
        )
        self._scratch = zeros(0).view(np.float32)

    def _pack(self, layer: LayerWeights, rotates: bool) -> Layer:
        (qkv, out, gate_up, down), pack, gain = layer.linears, self._matrices.pack, self._spec.residual_gain
        return Layer(
            pack(*qkv, forget=self._forget, role="qkv"),
            pack(*out, forget=self._forget, gain=gain),
            pack(*gate_up, forget=self._forget, gated=True),
            pack(*down, forget=self._forget, gain=gain),
            *map(self._matrices.vector, layer.norms),
            rotates=rotates,
        )

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        # A block holds all its layers, so that the blocks in use fill whole huge pages.
        self._cache = zeros(block_count * self.block_tokens * self.token_bytes)
        first_block = self._cache.reshape(block_count, len(self._layers), -1)[0]
        for layer, cache in zip(self._layers, first_block, strict=True):
            layer.cache = cache.ctypes.data

    def span_end(self, wanted: int, images: Sequence[ImageSpan]) -> int:
        return wanted

    def release(self, owner: int) -> None:
        """Everything is in the blocks."""

    def forward(self, spans: Sequence[Span]) -> list[list[Logits]]:
        states = self._final_states(spans)
        readouts = [readout for span in spans for readout in span.readouts]
        project, project_some = self._matrices.project, self._matrices.project_some
        rows = [row for row, readout in enumerate(readouts) if readout.ids is None]
        whole = iter(project(self._head, states[rows])[:, : self._spec.vocabulary_size])
        logits = (
            next(whole) if readout.ids is None else project_some(self._head, state[None], readout.ids)[0]
            for state, readout in zip(states, readouts, strict=True)
        )
        return [[next(logits) for _ in span.readouts] for span in spans]

    def _final_states(self, spans: Sequence[Span]) -> Logits:
        """Run the layers. Returns a row for each readout."""
        model, spec = self._model, self._spec
        group = model.heads // model.kv_heads
        tokens: list[int] = []
        positions: list[int] = []
        tables: list[int] = []
        blocks: list[int] = []
        kept: list[int] = []
        tile_starts = [0]
        for span in spans:
            count, first = len(span.tokens), len(tokens)
            assert span.start + count <= len(span.blocks) * self.block_tokens
            tiles = -(-count * group // self._tile_rows)
            tile_starts += [first * group + count * group * (tile + 1) // tiles for tile in range(tiles)]
            kept += [first + readout.offset for readout in span.readouts]
            tokens += span.tokens
            positions += range(span.start, span.start + count)
            tables += [len(blocks)] * count
            blocks += span.blocks
        indices = [np.array(values, np.int64) for values in (positions, tables, blocks, tile_starts, kept)]
        assert indices[2].max() < self.block_count
        angles = np.array([*positions, 0], np.float32)[:, None] * spec.frequencies
        rotations = [np.cos(angles), np.sin(angles)]
        for rotation in rotations:
            rotation[:-1] *= spec.rotary_gain
        longest = max(len(span.blocks) for span in spans) * self.block_tokens
        state, normed, *scratch = self._buffers(len(tokens), longest)
        self._embed(spans, tokens, state.reshape(-1, model.width))
        pointers = [array.ctypes.data for array in (*indices, *rotations, state, normed, *scratch)]
        pointers.append(
            self._matrices.rounded(len(tokens), max(spec.width, spec.mlp_width, spec.heads * spec.head_size))
        )
        batch = Batch(len(tokens), len(tile_starts) - 1, longest, len(kept), *pointers)
        self._matrices.kernels.forward(model, batch)
        return normed.reshape(-1, model.width)[: len(kept)]

    def _embed(self, spans: Sequence[Span], tokens: list[int], states: Logits) -> None:
        states[:] = widened(self._embeddings[tokens])
        if len(tokens) > _FEW_TOKENS:  # or in time the whole table would be in memory
            self._forget()
        if any(span.images for span in spans):
            from wholeturn.engines.local.models.vision import image_rows

            if found := image_rows(spans):
                places, (rows,) = found
                states[places.numpy()] = rows.float().numpy()
        states *= self._spec.embedding_gain

    def _buffers(self, tokens: int, longest: int) -> list[Logits]:
        """`Batch`'s arrays from `state` on. Memory is kept between steps, since fresh pages are slow."""
        model, layer = self._model, self._layers[0]
        widths = (
            model.width,
            model.width,
            layer.qkv.outputs,
            layer.out.inputs,
            layer.out.inputs,
            layer.down.inputs,
        )
        ends = np.cumsum(
            [*(tokens * width for width in widths), model.threads * self._tile_rows * longest]
        ).tolist()
        if ends[-1] > len(self._scratch):
            self._scratch = zeros(2 * ends[-1] * self._scratch.itemsize).view(np.float32)
        return [self._scratch[start:end] for start, end in zip([0, *ends], ends, strict=False)]
