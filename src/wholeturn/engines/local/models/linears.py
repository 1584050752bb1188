"""Faster and smaller linear layers for any transformers model. Its own code goes on calling them."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from wholeturn.engines.local.models import machine
from wholeturn.engines.local.models.matrices import Matrices, Role, Stored
from wholeturn.engines.local.models.progress import shown
from wholeturn.engines.local.network import TokenIds

logger = logging.getLogger(__name__)

Product = Callable[[Tensor], Tensor]
Make = Callable[[Tensor, Tensor | None, bool], Product]  # from weights, a bias, and whether it is the head

# Small layers that choose experts or a time step. They are sensitive, and models read their weights directly.
_LEFT_ALONE = {"gate", "router", "dt_proj"}
# transformers' names for the large layers, which a model reaches only by calling them.
_PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down")}
_TYPICAL_ROWS = 8
_GROUP = 32  # inputs that share a scale at four bits
_PIECE_ROWS = 1024  # outputs that are rounded, or widened again, at a time


def stored(tensor: Tensor) -> Stored:
    """The same memory, as numpy can hold it."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def forgetter(*tensors: Tensor) -> Callable[[], None]:
    """transformers maps weights from their files where it can. The result lets those pages leave memory."""
    mapped = [tensor for tensor in tensors if machine.is_in_file(tensor.data_ptr(), tensor.nbytes)]

    def forget() -> None:
        for tensor in mapped:
            machine.drop_pages(tensor.data_ptr(), tensor.nbytes)

    return forget


class KernelProduct:
    """A layer that `kernels.c` multiplies by."""

    def __init__(self, matrices: Matrices, weight: Tensor, bias: Tensor | None, is_head: bool) -> None:
        biases = [] if bias is None else [stored(bias)]
        role: Role = "head" if is_head else "other"
        self._matrix = matrices.pack([stored(weight)], biases, forget=forgetter(weight), role=role)
        self._matrices = matrices
        self._outputs = len(weight)
        self.wanted: TokenIds | None = None  # if set, the other outputs are left as zeros

    def __call__(self, states: Tensor) -> Tensor:
        rows = states.reshape(-1, states.shape[-1]).float().contiguous().numpy()
        if self.wanted is None:
            result = np.ascontiguousarray(self._matrices.project(self._matrix, rows)[:, : self._outputs])
        else:
            result = np.zeros((len(rows), self._outputs), np.float32)
            result[:, self.wanted] = self._matrices.project_some(self._matrix, rows, self.wanted)
        return torch.from_numpy(result).view(*states.shape[:-1], self._outputs).to(states.dtype)


@contextmanager
def scoring_only(model: Any, ids: TokenIds | None) -> Iterator[None]:
    """Meanwhile, the model may leave out the logits of all other tokens."""
    head = getattr(model.get_output_embeddings(), "forward", None)
    if not isinstance(head, KernelProduct):
        yield
        return
    head.wanted = ids
    try:
        yield
    finally:
        head.wanted = None


def pack_for_kernels(model: Any, matrices: Matrices) -> None:
    _replace(model, functools.partial(KernelProduct, matrices))


def quantize_for_torch(model: Any, bits: int, device: torch.device) -> None:
    """Needs no compiler, and runs on any device."""
    _replace(model, lambda weight, bias, is_head: _rounded(weight, bias, 8 if is_head else bits, device))


def pack_for_onednn(model: Any) -> None:
    """Lays weights out once, which plain `Linear` does again in every step. These calls are private."""
    for path, module in model.named_modules():
        if type(module) is nn.Linear and path.rpartition(".")[2] in _PROJECTIONS:
            try:
                packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, _TYPICAL_ROWS)
                product = functools.partial(_onednn_product, packed, module.bias)
                product(module.weight[:1])
            except (AttributeError, RuntimeError) as error:
                logger.debug("oneDNN is left out: %s", error)
                return
            _install(module, product)


def widen(model: Any) -> None:
    """To float32, except for the embeddings, which are large and only looked up."""
    for module in model.get_decoder().modules():
        if isinstance(module, nn.Embedding) and module.weight.dtype != torch.float32:
            table = module.weight.data
            del module.weight
            module.weight = table  # no longer a parameter
            module.register_forward_hook(lambda _, __, rows: rows.float())
    model.float()


def _replace(model: Any, make: Make) -> None:
    head = model.get_output_embeddings()
    inner = [
        m for path, m in model.get_decoder().named_modules() if path.rpartition(".")[2] not in _LEFT_ALONE
    ]
    for module in shown([m for m in dict.fromkeys([*inner, head]) if type(m) in (nn.Linear, Conv1D)]):
        weight = module.weight.T if type(module) is Conv1D else module.weight
        _install(module, make(weight, module.bias, module is head))
    for module in filter(_is_gated_experts, inner):
        ups, downs = (_split_experts(module, name, make) for name in ("gate_up_proj", "down_proj"))
        module.forward = functools.partial(_run_experts, ups, module._apply_gate, downs)


def _is_gated_experts(module: Any) -> bool:
    """The layout that transformers gives most mixtures: a stack of matrices for each of two layers."""
    return (
        getattr(module, "has_gate", False)
        and not getattr(module, "has_post_expert_norm", False)
        and all(
            hasattr(module, name)
            for name in ("gate_up_proj", "down_proj", "is_transposed", "has_bias", "_apply_gate")
        )
    )


def _split_experts(module: Any, name: str, make: Make) -> list[Product]:
    stack = getattr(module, name)
    biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(stack)
    setattr(module, name, nn.Parameter(stack.new_empty(0), requires_grad=False))
    weights = stack.mT if module.is_transposed else stack
    return [make(weight, bias, False) for weight, bias in zip(weights, biases, strict=True)]


def _run_experts(
    ups: list[Product],
    gate: Product,
    downs: list[Product],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The last three have the names under which models pass them."""
    result = torch.zeros_like(hidden_states)
    for expert in top_k_index.flatten().bincount().nonzero()[:, 0].tolist():
        rows, ranks = torch.where(top_k_index == expert)
        output = downs[expert](gate(ups[expert](hidden_states[rows]))) * top_k_weights[rows, ranks, None]
        result.index_add_(0, rows, output.to(result.dtype))
    return result


def _install(module: Any, product: Product) -> None:
    module.forward = product
    module.weight = nn.Parameter(module.weight.new_empty(0), requires_grad=False)  # models ask for its dtype


def _onednn_product(packed: Tensor, bias: Tensor | None, states: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(states, packed, bias, "none", [], "")


def _rounded(weight: Tensor, bias: Tensor | None, bits: int, device: torch.device) -> Product:
    if bits == 4 and weight.shape[1] % _GROUP:
        bits = 8
    pieces, forget = [], forgetter(weight)
    for piece in torch.split(weight, _PIECE_ROWS):
        pieces.append((_four_bits if bits == 4 else _eight_bits)(piece.to(device).float()))
        forget()
    bias = None if bias is None else bias.to(device)

    def product(states: Tensor) -> Tensor:
        rows = states.reshape(-1, states.shape[-1])
        result = torch.cat([piece(rows) for piece in pieces], 1).to(states.dtype)
        return (result if bias is None else result.add_(bias)).view(*states.shape[:-1], -1)

    return product


def _eight_bits(weight: Tensor) -> Product:
    scales = (weight.abs().amax(1).clamp_min(1e-30) / 127).bfloat16()
    levels = (weight / scales[:, None]).round_().clamp_(-127, 127).to(torch.int8).contiguous()

    def fast() -> Product:
        return lambda rows: torch._weight_int8pack_mm(rows.bfloat16().contiguous(), levels, scales)

    return _fast_if_right(fast, lambda rows: rows @ (levels * scales.to(rows.dtype)[:, None]).T, weight)


def _four_bits(weight: Tensor) -> Product:
    groups = torch.unflatten(weight, 1, (-1, _GROUP))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low).clamp_min(1e-30) / 15).bfloat16()
    middles = (low + 8 * scales.float()).bfloat16()
    levels = ((groups - middles) / scales + 8).round_().clamp_(0, 15).to(torch.uint8)
    pairs = levels[..., : _GROUP // 2] | levels[..., _GROUP // 2 :] << 4

    def fast() -> Product:
        packed = torch._convert_weight_to_int4pack_for_cpu(levels.flatten(1).int().contiguous(), 1)
        both = torch.cat([scales, middles], 2).transpose(0, 1).contiguous()
        return lambda rows: torch._weight_int4pack_mm_for_cpu(
            rows.bfloat16().contiguous(), packed, _GROUP, both
        )

    def plain(rows: Tensor) -> Tensor:
        widened = torch.cat([pairs & 15, pairs >> 4], 2).to(rows.dtype).sub_(8).mul_(scales).add_(middles)
        return rows @ widened.flatten(1).T

    return _fast_if_right(fast, plain, weight)


def _fast_if_right(make_fast: Callable[[], Product], plain: Product, weight: Tensor) -> Product:
    """torch's kernels for rounded weights are private, and fit only some CPUs and shapes. Try them first."""
    if weight.device.type != "cpu" or weight.shape[1] % _GROUP:  # they would read past a row's end
        return plain
    try:
        fast, sample = make_fast(), weight[:2]
        wanted = plain(sample)
        return fast if (fast(sample) - wanted).norm() <= 0.02 * wanted.norm() else plain
    except (AttributeError, RuntimeError, TypeError):
        return plain
