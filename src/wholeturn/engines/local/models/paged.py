"""transformers' own layers over our KV cache, on any device.

The spans of a step are laid end to end as one sequence with no cache. Only attention mixes positions,
and for that the model calls the function that we register, which knows where each span's past is kept.
"""

import contextvars
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from wholeturn.engines.local.models.linears import scoring_only
from wholeturn.engines.local.models.vision import TOKEN_TYPE_NAMES, alone_on, image_rows, sees, showing
from wholeturn.engines.local.network import ImageSpan, Logits, Span, TokenIds

_ATTENTION = "wholeturn"
_BATCHED_UP_TO = 8  # spans of one length, up to this one, attend together
_LENGTH_BUCKET = 256  # if their contexts are about as long, since all are padded to the longest


class UnsupportedByPaging(Exception):
    """The model needs something that this network does not do."""


@dataclass(slots=True)
class _Group:
    """Spans that attend in one call."""

    rows: Tensor  # [spans, queries]: where their tokens are in the step
    slots: Tensor  # [spans, keys]: where their contexts are in the cache
    distances: Tensor  # [spans, 1, queries, keys]: from key to query; negative for the future and padding
    masks: dict[int | None, Tensor]

    def mask(self, window: int | None, ahead: Tensor | None) -> Tensor:
        if window not in self.masks:
            visible = self.distances >= (0 if ahead is None else -ahead[self.rows][:, None, :, None])
            self.masks[window] = visible & (self.distances < window) if window else visible
        return self.masks[window]


@dataclass(slots=True)
class _Step:
    caches: list[tuple[Tensor, Tensor]]  # for each call of attention: keys and values, [slots, heads, size]
    windows: list[int | None]
    slots: Tensor  # where this step's tokens go
    groups: list[_Group]
    ahead: dict[int | None, Tensor]  # by window: how many later tokens each token sees, if any does
    calls: int = 0


_step: contextvars.ContextVar[_Step] = contextvars.ContextVar("step")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    step = _step.get()
    if attention_mask is not None or options.get("position_bias") is not None:
        raise UnsupportedByPaging("its attention has a mask or a bias of its own")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if step.calls == len(step.caches):  # the first step, which finds the shapes
        step.caches.append((torch.empty_like(key), torch.empty_like(value)))
    keys, values = step.caches[step.calls]
    window = options.get("sliding_window") or step.windows[min(step.calls, len(step.windows) - 1)]
    step.calls += 1
    keys.index_copy_(0, step.slots, key)
    values.index_copy_(0, step.slots, value)
    output = query.new_empty(*query.shape[:2], value.shape[-1])
    for group in step.groups:
        picked = (_pick(query, group.rows), _pick(keys, group.slots), _pick(values, group.slots))
        attended = _attend(*picked, group.mask(window, step.ahead.get(window)), options)
        output.index_copy_(0, group.rows.flatten(), attended.transpose(1, 2).flatten(0, 1))
    return output[None], None


def _pick(states: Tensor, indices: Tensor) -> Tensor:
    return torch.unflatten(states.index_select(0, indices.flatten()), 0, indices.shape).transpose(1, 2)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    """The heads that share a key head attend as one, with their queries end to end.

    On CUDA, `enable_gqa` with a mask would take the kernel that keeps every score, which needs gigabytes.
    """
    scale, cap, sinks = options.get("scaling"), options.get("softcap"), options.get("s_aux")
    spans, heads, count, size = query.shape
    kv_heads = keys.shape[1]
    query, mask = query.reshape(spans, kv_heads, -1, size), mask.repeat(1, 1, heads // kv_heads, 1)
    if cap is None and sinks is None:
        attended = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return attended.reshape(spans, heads, count, -1)
    parts = []
    for head in range(kv_heads):  # one at a time, since here all its scores are in memory
        scores = (query[:, head] @ keys[:, head].mT).float() * (scale or size**-0.5)
        if cap is not None:
            scores = torch.tanh(scores / cap) * cap
        scores = scores.masked_fill(~mask[:, 0], -torch.inf)
        if sinks is not None:  # a key for each head that takes weight and has no value
            own = sinks.view(kv_heads, -1)[head].repeat_interleave(count)
            scores = torch.cat([scores, own[None, :, None].expand(spans, -1, 1)], -1)
        parts.append(scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values[:, head])
    return torch.stack(parts, 1).reshape(spans, heads, count, -1)


AttentionInterface.register(_ATTENTION, _attention)


def _windows(config: Any) -> list[int | None]:
    """Each layer's sliding window. Raises for what a short trial would not reveal."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedByPaging(f"it has layers of type {min(others)}")
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(part for part in rope.values() if isinstance(part, dict))]
    if any(rope.get("rope_type") in ("dynamic", "longrope") for rope in ropes):
        raise UnsupportedByPaging("its rotary embedding changes with the length of the sequence")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedByPaging("its attention counts positions by itself")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _two_way_windows(model: Any, windows: list[int | None]) -> set[int | None]:
    """The windows of the layers in which an image's tokens all see each other."""
    if not sees(model):
        return set()
    if hasattr(model.base_model, "get_rope_index"):
        raise UnsupportedByPaging("its positions have three axes")
    if model.config.model_type == "gemma3":
        return set(windows)
    if model.config.model_type == "gemma4":
        two_way = model.config.get_text_config().use_bidirectional_attention == "vision"
        return set(windows) - {None} if two_way else set()
    if not TOKEN_TYPE_NAMES.isdisjoint(inspect.signature(model.forward).parameters):
        raise UnsupportedByPaging("its attention treats images in a way of its own")
    return set()


def _rest_of_image(places: Tensor, count: int) -> Tensor:
    """For each of `count` tokens, how many image tokens follow in the same run."""
    ends = places[torch.diff(places, append=places[-1:]) != 1]
    rest = torch.zeros(count, dtype=torch.int32)
    rest[places] = (ends[torch.searchsorted(ends, places)] - places).int()
    return rest


class PagedNetwork:
    """A transformers model as a `Network`, with our paged attention until `restore` is called."""

    paged = True
    block_tokens = 16

    def __init__(self, model: Any) -> None:
        self._model = model
        self._windows = _windows(model.config.get_text_config())
        self._two_way_windows = _two_way_windows(model, self._windows)
        if not model.is_backend_compatible():
            raise UnsupportedByPaging("its attention cannot be replaced")
        self._decoder = model.get_decoder() if sees(model) else model  # an encoder keeps its own attention
        self._stock_attention = self._decoder.config._attn_implementation
        self._caches: list[tuple[Tensor, Tensor]] = []
        self.block_count = 0
        self._decoder.set_attn_implementation(_ATTENTION)

    def restore(self) -> None:
        self._decoder.set_attn_implementation(self._stock_attention)

    @property
    def token_bytes(self) -> int:
        return sum(cache[0].nbytes for pair in self._shapes() for cache in pair)

    def allocate(self, block_count: int) -> None:
        slots = block_count * self.block_tokens
        self._caches = [
            (keys.new_empty(slots, *keys.shape[1:]), values.new_empty(slots, *values.shape[1:]))
            for keys, values in self._shapes()
        ]
        self.block_count = block_count

    def span_end(self, wanted: int, images: Sequence[ImageSpan]) -> int:
        cut = (seen.end for seen in images if self._two_way_windows and seen.start < wanted < seen.end)
        return next(cut, wanted)

    def release(self, owner: int) -> None:
        """Everything is in the blocks."""

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> list[list[Logits]]:
        with alone_on(self._model.device):
            return self._forward(spans)

    def _forward(self, spans: Sequence[Span]) -> list[list[Logits]]:
        device = self._model.device
        tokens: list[int] = []
        positions: list[int] = []
        kept: list[int] = []
        slots: list[Tensor] = []
        alike: dict[tuple[int, int], list[tuple[int, Tensor]]] = {}
        for span in spans:
            count, end = len(span.tokens), span.start + len(span.tokens)
            starts = torch.tensor(span.blocks)[:, None] * self.block_tokens
            context = (starts + torch.arange(self.block_tokens)).flatten()[:end]
            bucket = end // _LENGTH_BUCKET if count <= _BATCHED_UP_TO else -1 - len(tokens)
            alike.setdefault((count, bucket), []).append((len(tokens), context))
            slots.append(context[span.start :])
            kept += [len(tokens) + readout.offset for readout in span.readouts]
            tokens += span.tokens
            positions += range(span.start, end)
        groups = [_group(count, members, device) for (count, _), members in alike.items()]
        ahead = {}
        if self._two_way_windows and (found := image_rows(spans)) and len(found[0]):
            ahead = dict.fromkeys(self._two_way_windows, _rest_of_image(found[0], len(tokens)).to(device))
        reset = _step.set(_Step(self._caches, self._windows, torch.cat(slots).to(device), groups, ahead))
        try:
            with showing(self._model, spans), scoring_only(self._model, _wanted_ids(spans)):
                logits = self._model(
                    input_ids=torch.tensor([tokens], device=device),
                    position_ids=torch.tensor([positions], device=device),
                    logits_to_keep=torch.tensor(kept or [0], device=device),
                    use_cache=False,
                ).logits[0]
        finally:
            _step.reset(reset)
        if len(logits) != max(len(kept), 1):  # it ignored `logits_to_keep`
            logits = logits[kept]
        rows = iter(logits.float().cpu().numpy())
        return [[next(rows) if r.ids is None else next(rows)[r.ids] for r in span.readouts] for span in spans]

    def _shapes(self) -> list[tuple[Tensor, Tensor]]:
        if not self._caches:
            self.forward([Span(owner=0, tokens=[0], start=0, blocks=[0])])
        if not self._caches:
            raise UnsupportedByPaging("it never called our attention")
        return self._caches


def _wanted_ids(spans: Sequence[Span]) -> TokenIds | None:
    """The tokens whose logits are read in this step, unless that is all of them."""
    lists = [readout.ids for span in spans for readout in span.readouts]
    some = [ids for ids in lists if ids is not None]
    return np.unique(np.concatenate([[0], *some])) if len(some) == len(lists) else None


def _group(count: int, members: list[tuple[int, Tensor]], device: torch.device) -> _Group:
    lengths = torch.tensor([len(context) for _, context in members])
    keys, queries = torch.arange(int(lengths.max())), torch.arange(count)
    # Pad with a slot of the span's own: another's may hold a NaN, which a mask does not cancel.
    slots = torch.stack([context[keys.clamp(max=len(context) - 1)] for _, context in members])
    rows = torch.tensor([first for first, _ in members])[:, None] + queries
    positions = (lengths[:, None] - count + queries).to(device, torch.int32)
    distances = positions[:, None, :, None] - keys.to(device, torch.int32)
    return _Group(rows.to(device), slots.to(device), distances, {})
