"""Lays out a model's weights for oneDNN once. Plain `Linear` does so again in every step."""

import functools
from typing import Any

import torch

# transformers' names for the large layers, which a model reaches only by calling them.
_PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down")}
_TYPICAL_ROWS = 8


def pack_linears(model: Any) -> None:
    if model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for path, module in model.named_modules():
        is_plain = type(module) is torch.nn.Linear and module.weight.dtype in (torch.float32, torch.bfloat16)
        if is_plain and path.rpartition(".")[2] in _PROJECTIONS:
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, _TYPICAL_ROWS)
            module.forward = functools.partial(_linear, packed, module.bias)
            module.weight = torch.nn.Parameter(module.weight.new_empty(0), requires_grad=False)


def _linear(packed: torch.Tensor, bias: torch.Tensor | None, states: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(states, packed, bias, "none", [], "")
