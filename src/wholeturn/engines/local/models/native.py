"""Llama-shaped models on a CPU. transformers loads the weights; `kernels.c` runs them.

For a small model most of a step in torch is Python and dispatch. Here a step is one call.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wholeturn.engines.local.models.kernels import Batch, Decoder, Layer, Matrix
from wholeturn.engines.local.models.vision import picture_rows
from wholeturn.engines.local.network import Logits, Seen, Span, TokenIds

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the sequence's length
_CACHE_LINE_BYTES = 64


def is_llama_shaped(model: Any) -> bool:
    config = model.config
    return (
        config.model_type in MODEL_TYPES
        and type(model).__module__.startswith("transformers.models.")
        and model.dtype in (torch.float32, torch.bfloat16)
        and getattr(config, "quantization_config", None) is None
        and config.hidden_act == "silu"
        and model.model.rotary_emb.rope_type in _FIXED_ROPES
        and (getattr(config, "sliding_window", None) or math.inf) >= config.max_position_embeddings
    )


def fits_panels(model: Any, panel: int) -> bool:
    sizes = (
        model.config.hidden_size,
        model.config.intermediate_size,
        model.model.layers[0].self_attn.head_dim,
    )
    return all(size % panel == 0 for size in sizes)


def _aligned(size_bytes: int) -> NDArray[np.uint8]:
    """Zeros that take no memory until written. numpy asks for huge pages, which torch does not."""
    memory = np.zeros(size_bytes + _CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][:size_bytes]


class _Packer:
    """Lays weights out in panels, one after another in the order of use, and keeps them alive."""

    def __init__(self, model: Any, panel: int, paired: bool, int8: bool) -> None:
        self._panel = panel
        self._paired = paired
        self._dtype = torch.int8 if int8 else model.dtype
        linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        count = sum((linear.out_features + panel) * linear.in_features for linear in linears)
        self._lines = torch.from_numpy(_aligned(count * self._dtype.itemsize)).view(self._dtype)
        self._used = 0
        self._vectors: list[torch.Tensor] = []

    def vector(self, values: torch.Tensor | None) -> int | None:
        if values is None:
            return None
        self._vectors.append(values.to(torch.float32, copy=True).contiguous())
        return self._vectors[-1].data_ptr()

    def matrix(self, *linears: Any, interleave: bool = False) -> Matrix:
        """Fuse layers that share an input: end to end, or alternating by half a panel."""
        weight = self._fuse([linear.weight for linear in linears], interleave)
        bias = (
            None if linears[0].bias is None else self._fuse([linear.bias for linear in linears], interleave)
        )
        scale = None
        if self._dtype == torch.int8:
            scale = weight.abs().amax(1).float().clamp_min(1e-30) / 127
            weight = (weight / scale[:, None]).round_()
        outputs, inputs = weight.shape
        halves = weight.view(-1, 2, self._panel // 2, inputs)
        if self._paired:
            lines = weight.view(-1, self._panel, inputs // 2, 2).transpose(1, 2)
        elif self._dtype == torch.bfloat16:
            lines = halves.permute(0, 3, 2, 1)
        else:
            lines = halves.permute(0, 3, 1, 2)
        place = self._lines[self._used : self._used + weight.numel()]
        place.view(lines.shape).copy_(lines)
        self._used += weight.numel()
        return Matrix(place.data_ptr(), self.vector(scale), self.vector(bias), inputs, outputs)

    def _fuse(self, parts: list[torch.Tensor], interleave: bool) -> torch.Tensor:
        if interleave:
            return torch.stack(
                [torch.unflatten(part, 0, (-1, self._panel // 2)) for part in parts], 1
            ).flatten(0, 2)
        if padding := -sum(len(part) for part in parts) % self._panel:
            parts = [*parts, parts[0].new_zeros(padding, *parts[0].shape[1:])]
        return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()

    def layer(self, layer: Any) -> Layer:
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        norms = [layer.input_layernorm, layer.post_attention_layernorm, *head_norms]
        return Layer(
            self.matrix(attention.q_proj, attention.k_proj, attention.v_proj),
            self.matrix(attention.o_proj),
            self.matrix(mlp.gate_proj, mlp.up_proj, interleave=True),
            self.matrix(mlp.down_proj),
            *(self.vector(None if norm is None else norm.weight) for norm in norms),
        )


class NativeNetwork:
    """Keeps its own copy of the weights, so the model that it was made from can be dropped."""

    paged = True

    @torch.no_grad()
    def __init__(self, model: Any, kernels: ctypes.CDLL, int8: bool = False) -> None:
        config, body = model.config, model.model
        self.block_tokens: int = kernels.panel_size()
        self.block_count = 0
        self._kernels = kernels
        self._tile_rows: int = kernels.tile_rows()
        self._packer = _Packer(model, self.block_tokens, bool(kernels.is_paired()), int8)
        self._layers = (Layer * len(body.layers))(*map(self._packer.layer, body.layers))
        self._head = self._packer.matrix(model.lm_head)
        self._vocabulary_size: int = model.lm_head.out_features
        self._embeddings = body.embed_tokens.weight.clone()
        self._frequencies = body.rotary_emb.inv_freq.float().numpy().copy()
        self._rope_scale = np.float32(body.rotary_emb.attention_scaling)
        self._model = Decoder(
            self._layers,
            self._packer.vector(body.norm.weight),
            len(body.layers),
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            body.layers[0].self_attn.head_dim,
            torch.get_num_threads(),
            config.rms_norm_eps,
        )
        shape = self._model
        self.token_bytes: int = (
            2 * shape.layer_count * shape.kv_heads * shape.head_size * model.dtype.itemsize
        )
        self._scratch = _aligned(0).view(np.float32)

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        self._cache = _aligned(block_count * self.block_tokens * self.token_bytes).reshape(
            len(self._layers), -1
        )
        for layer, cache in zip(self._layers, self._cache, strict=True):
            layer.cache = cache.ctypes.data

    def span_end(self, wanted: int, pictures: Sequence[Seen]) -> int:
        return wanted

    def release(self, owner: int) -> None:
        """Everything is in the blocks."""

    def forward(self, spans: Sequence[Span]) -> list[list[Logits]]:
        states = self._final_states(spans)
        readouts = [readout for span in spans for readout in span.readouts]
        whole = iter(
            self._project(states[[row for row, readout in enumerate(readouts) if readout.ids is None]])
        )
        logits = (
            next(whole) if readout.ids is None else self._project_some(state, readout.ids)
            for state, readout in zip(states, readouts, strict=True)
        )
        return [[next(logits) for _ in span.readouts] for span in spans]

    def _final_states(self, spans: Sequence[Span]) -> Logits:
        """Run the layers. Returns a row for each readout."""
        model = self._model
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
        angles = indices[0].astype(np.float32)[:, None] * self._frequencies
        rotations = [np.cos(angles) * self._rope_scale, np.sin(angles) * self._rope_scale]
        longest = max(len(span.blocks) for span in spans) * self.block_tokens
        state, normed, *scratch = self._buffers(len(tokens), longest)
        state[:] = self._embeddings[tokens].float().numpy().ravel()
        if found := picture_rows(spans):
            places, (rows,) = found
            state.reshape(-1, model.width)[places.numpy()] = rows.float().numpy()
        pointers = [array.ctypes.data for array in (*indices, *rotations, state, normed, *scratch)]
        self._kernels.forward(model, Batch(len(tokens), len(tile_starts) - 1, longest, len(kept), *pointers))
        return normed.reshape(-1, model.width)[: len(kept)]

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
            self._scratch = _aligned(2 * ends[-1] * self._scratch.itemsize).view(np.float32)
        return [self._scratch[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def _project(self, states: Logits) -> Logits:
        logits = np.empty((len(states), self._head.outputs), np.float32)
        self._kernels.project(self._model, self._head, states.ctypes.data, len(states), logits.ctypes.data)
        return logits[:, : self._vocabulary_size]

    def _project_some(self, state: Logits, ids: TokenIds) -> Logits:
        assert ids[0] >= 0 and ids[-1] < self._vocabulary_size
        panels, rows = np.unique(ids // self.block_tokens, return_inverse=True)
        logits = np.empty((len(panels), self.block_tokens), np.float32)
        self._kernels.project_panels(
            self._head, state.ctypes.data, panels.ctypes.data, len(panels), logits.ctypes.data
        )
        return logits[rows, ids % self.block_tokens]
