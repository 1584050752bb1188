"""The fallback: each sequence runs alone, with the cache that transformers gives it.

Such a cache may be a recurrent state, which cannot go back or be shared. So there are no drafts and no
prefix cache, and blocks only count memory.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from wholeturn.engines.local.models.vision import TOKEN_TYPE_NAMES, Encoded, alone_on, image_rows, showing
from wholeturn.engines.local.network import ImageSpan, Logits, Span

# transformers has renamed the argument, and recurrent models have had names of their own.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class TransformersNetwork:
    """A `Network` that runs a transformers model as it is."""

    paged = False
    block_tokens = 16

    def __init__(self, model: Any, one_by_one: bool = False) -> None:
        """`one_by_one` is for models that cannot continue a cache by several tokens at once."""
        config = model.config.get_text_config()
        parameters = inspect.signature(model.forward).parameters
        self._model = model
        self._one_by_one = one_by_one
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), _CACHE_NAMES[0])
        self._trims_logits = "logits_to_keep" in parameters
        self._token_type_names = TOKEN_TYPE_NAMES & parameters.keys()
        self._caches: dict[int, Any] = {}
        self._positions: dict[int, int] = {}  # the next one, where images have put it out of step
        self.block_count = 0
        # An estimate, as if every layer were attention.
        heads = getattr(config, "num_attention_heads", 1)
        kv_heads = getattr(config, "num_key_value_heads", None)
        kv_width = config.hidden_size * (kv_heads if isinstance(kv_heads, int) else heads) // heads
        self.token_bytes: int = 2 * config.num_hidden_layers * kv_width * model.dtype.itemsize

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count

    def span_end(self, wanted: int, images: Sequence[ImageSpan]) -> int:
        """transformers builds masks and positions for images only on an empty cache."""
        return max(wanted, *(seen.end for seen in images))

    def release(self, owner: int) -> None:
        self._positions.pop(owner, None)
        self._caches.pop(owner, None)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> list[list[Logits]]:
        with alone_on(self._model.device):
            return [self._forward(span) for span in spans]

    def _forward(self, span: Span) -> list[Logits]:
        if span.start == 0:
            self.release(span.owner)
        wanted = len(span.tokens) - span.readouts[0].offset if span.readouts else 1
        if self._one_by_one and span.start:
            logits = torch.cat([self._feed(span.owner, [token], 1) for token in span.tokens])
        else:
            with showing(self._model, [span]):
                logits = self._feed(span.owner, span.tokens, wanted, **self._about_images(span))
        rows = logits[-wanted:].float().cpu().numpy()
        return [
            rows[readout.offset - len(span.tokens)][slice(None) if readout.ids is None else readout.ids]
            for readout in span.readouts
        ]

    def _about_images(self, span: Span) -> dict[str, Any]:
        if (found := image_rows([span])) is None:
            return {}
        tokens = torch.tensor([span.tokens], device=self._model.device)
        types = torch.zeros_like(tokens).index_fill(1, found[0].to(tokens.device), 1)
        arguments = dict.fromkeys(self._token_type_names, types)
        if lay_out := getattr(self._model.base_model, "get_rope_index", None):
            encoded = (seen.features for seen in span.images if isinstance(seen.features, Encoded))
            grids = torch.cat([each.grid for each in encoded if each.grid is not None])
            arguments["position_ids"], _ = lay_out(tokens, mm_token_type_ids=types, image_grid_thw=grids)
        return arguments

    def _feed(self, owner: int, tokens: Sequence[int], wanted: int, **arguments: Any) -> torch.Tensor:
        arguments[self._cache_name] = self._caches.get(owner)
        if owner in self._positions:
            positions = self._positions[owner] + torch.arange(len(tokens), device=self._model.device)
            arguments["position_ids"] = positions.expand(3, 1, -1)
        if "position_ids" in arguments:
            self._positions[owner] = int(arguments["position_ids"].max()) + 1
        if self._trims_logits:
            arguments["logits_to_keep"] = wanted
        output = self._model(
            input_ids=torch.tensor([tokens], device=self._model.device), use_cache=True, **arguments
        )
        self._caches[owner] = output[self._cache_name]
        logits: torch.Tensor = output.logits[0, -wanted:]
        return logits
