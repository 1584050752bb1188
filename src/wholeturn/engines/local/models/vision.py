"""A model's processor and vision encoder, and how their output gets into the text decoder.

An image is encoded once, apart from any sequence. Its rows then overwrite the embeddings of the image
tokens, whichever network runs the decoder.
"""

import inspect
import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from wholeturn.core.errors import RequestError
from wholeturn.engines.local.network import Span

_SEPARATE_TILES = ("idefics3", "smolvlm")  # no tile's rows depend on another's
TOKEN_TYPE_NAMES = frozenset({"token_type_ids", "mm_token_type_ids"})  # arguments that mark the image tokens
_mps_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Encoded:
    """The vision encoder's output for one image."""

    offsets: Tensor  # of the image tokens, among the image's tokens; the others are markup
    rows: Tensor  # [layers, image tokens, width]: embeddings, then any rows that later layers add
    grid: Tensor | None  # the patches' layout, for a model whose positions have three axes

    @property
    def size_bytes(self) -> int:
        return self.rows.nbytes


class TransformersVision:
    """The `Vision` of a transformers model and its processor."""

    def __init__(self, model: Any, processor: Any, processor_kwargs: dict[str, Any]) -> None:
        self._encoder = model.base_model
        self._image_token: int = model.config.image_token_id
        weight = next(each for each in model.parameters() if not each.is_meta)  # the decoder's may be gone
        self._device, self._dtype = weight.device, weight.dtype
        self._processor = processor
        self._kwargs = processor_kwargs

    def expand(self, file: bytes) -> tuple[int, ...]:
        return tuple(self._process(file)["input_ids"][0].tolist())

    @torch.inference_mode()
    def encode(self, file: bytes) -> Encoded:
        inputs = self._process(file)
        with alone_on(self._device):
            return self._encode(inputs.to(device=self._device, dtype=self._dtype))

    def _encode(self, inputs: Any) -> Encoded:
        taken = inspect.signature(self._encoder.get_image_features).parameters
        pixels = {name: value for name, value in inputs.items() if name in taken}
        parts = [pixels]
        if self._encoder.config.model_type in _SEPARATE_TILES:  # one at a time, for the sake of memory
            tiles = range(pixels["pixel_values"].shape[1])
            parts = [{name: value[:, tile : tile + 1] for name, value in pixels.items()} for tile in tiles]
        rows = torch.cat([self._rows(part) for part in parts], 1)
        offsets = (inputs["input_ids"][0] == self._image_token).nonzero()[:, 0].cpu()
        assert len(offsets) == rows.shape[1], "the processor and the encoder disagree on an image's length"
        return Encoded(offsets, rows, inputs.get("image_grid_thw"))

    def _rows(self, pixels: dict[str, Tensor]) -> Tensor:
        output = self._encoder.get_image_features(**pixels, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack(
            [torch.cat([part.reshape(-1, part.shape[-1]) for part in each]) for each in layers]
        )

    def _process(self, file: bytes) -> Any:
        try:
            return self._processor(
                images=[Image.open(io.BytesIO(file))],
                text=[str(self._processor.image_token)],
                add_special_tokens=False,
                return_tensors="pt",
                **self._kwargs,
            )
        except ValueError as error:
            raise RequestError(f"the model's processor refused it ({str(error)[:300]})") from error


def alone_on(device: torch.device) -> AbstractContextManager[object]:
    """The encoder has a thread of its own, and two threads that use MPS at once can abort the process."""
    return _mps_lock if device.type == "mps" else nullcontext()


def sees(model: Any) -> bool:
    return hasattr(model.base_model, "get_image_features") and hasattr(model.config, "image_token_id")


def image_rows(spans: Sequence[Span]) -> tuple[Tensor, Tensor] | None:
    """Where the image tokens are among the spans' tokens, laid end to end, and the rows for them."""
    places, rows, first = [], [], 0
    for span in spans:
        for seen in span.images:
            assert isinstance(seen.features, Encoded)
            offsets = seen.features.offsets + (seen.start - span.start)
            inside = (offsets >= 0) & (offsets < len(span.tokens))
            places.append(offsets[inside] + first)
            rows.append(seen.features.rows[:, inside])
        first += len(span.tokens)
    return (torch.cat(places), torch.cat(rows, 1)) if places else None


@contextmanager
def showing(model: Any, spans: Sequence[Span]) -> Iterator[None]:
    """Meanwhile, the model's decoder gets these spans' images."""
    if (found := image_rows(spans)) is None:
        yield
        return
    places, (rows, *later) = found[0].to(model.device), found[1].to(model.dtype)

    def show(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        kwargs["inputs_embeds"] = embeddings = kwargs["inputs_embeds"].index_copy(1, places, rows[None])
        if later:
            is_image = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool).index_fill(
                1, places, True
            )
            kwargs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": later}
        return args, kwargs

    with model.get_decoder().register_forward_pre_hook(show, with_kwargs=True):
        yield
