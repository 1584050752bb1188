"""What `kernels.c` must know of a Llama-shaped model, read from its configuration and its tensors' names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wholeturn.engines.local.models.matrices import Floats, Stored

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "granitemoehybrid")
EMBEDDINGS, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
_TRAINED_CONTEXT = "original_max_position_embeddings"


class UnsupportedByKernels(Exception):
    """The model is not one that the kernels can run whole."""


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """The sizes and constants of a Llama-shaped model."""

    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary_size: int
    context: int
    epsilon: float
    tied: bool
    rotates: tuple[bool, ...]  # for each layer
    frequencies: Floats
    rotary_gain: float
    attention_scale: float
    embedding_gain: float
    residual_gain: float
    logit_gain: float


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """One layer's tensors, as the checkpoint holds them."""

    linears: list[tuple[list[Stored], list[Stored]]]  # weights and biases, in the order of `Layer`'s matrices
    norms: list[Stored | None]


def read_model_config(config: Mapping[str, Any]) -> ModelConfig:
    """Defaults differ between model types, so a missing setting is left for transformers to fill in."""
    try:
        return _read(config)
    except (KeyError, TypeError) as error:
        raise UnsupportedByKernels(f"its configuration lacks a setting: {error}") from None


def _read(config: Mapping[str, Any]) -> ModelConfig:
    kind, layers, context = (
        config[key] for key in ("model_type", "num_hidden_layers", "max_position_embeddings")
    )
    if kind not in MODEL_TYPES or config.get("quantization_config") or config["hidden_act"] != "silu":
        raise UnsupportedByKernels("it is not Llama-shaped")
    width, heads, mlp_width = (
        config["hidden_size"],
        config["num_attention_heads"],
        config["intermediate_size"],
    )
    head_size = config["head_dim"] if kind == "qwen3" else config.get("head_dim") or width // heads
    windowed = kind == "mistral" or config.get("use_sliding_window")
    if windowed and (config["sliding_window"] or context) < context:
        raise UnsupportedByKernels("it has a sliding window")
    rotates = [True] * layers
    if kind == "smollm3":
        rotates = [bool(flag) for flag in config["no_rope_layers"][:layers]]
    if kind == "granitemoehybrid":
        if config["num_local_experts"] or set(config["layer_types"]) - {"attention", "full_attention"}:
            raise UnsupportedByKernels("it has experts or recurrent layers")
        rotates, mlp_width = (
            [config["position_embedding_type"] == "rope"] * layers,
            config["shared_intermediate_size"],
        )
    granite = kind.startswith("granite")
    return ModelConfig(
        width,
        mlp_width,
        heads,
        config["num_key_value_heads"],
        head_size,
        config["vocab_size"],
        context,
        config["rms_norm_eps"],
        config["tie_word_embeddings"],
        tuple(rotates),
        *_rotary(config, head_size),
        attention_scale=config["attention_multiplier"] if granite else head_size**-0.5,
        embedding_gain=config["embedding_multiplier"] if granite else 1.0,
        residual_gain=config["residual_multiplier"] if granite else 1.0,
        logit_gain=1 / config["logits_scaling"] if granite else 1.0,
    )


def _rotary(config: Mapping[str, Any], size: int) -> tuple[Floats, float]:
    """The turn for each position in each pair of a head's dimensions, and the factor on queries and keys."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind, base = (
        rope.get("rope_type") or rope.get("type") or "default",
        rope.get("rope_theta") or config["rope_theta"],
    )
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        raise UnsupportedByKernels("it turns only a part of each head")
    pairs = np.arange(size // 2)
    frequencies, gain = float(base) ** (-2 * pairs / size), 1.0
    if kind == "default":
        return frequencies.astype(np.float32), gain
    factor = rope["factor"]
    trained: Any = config.get(_TRAINED_CONTEXT) or rope.get(_TRAINED_CONTEXT)
    if kind == "linear":
        stretched = np.ones(len(pairs))
    elif kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        stretched = (high - trained * frequencies / math.tau) / (high - low)
    elif kind == "yarn" and not rope.get("mscale") and rope.get("truncate", True):
        fast, slow = (
            size * math.log(trained / (turns * math.tau)) / (2 * math.log(base))
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        stretched = (pairs - first) / (last - first or 0.001)
        gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    else:
        raise UnsupportedByKernels(f"its rotary embedding is of type {kind}")
    return (frequencies * (1 + stretched.clip(0, 1) * (1 / factor - 1))).astype(np.float32), gain


def find_layers(spec: ModelConfig, tensors: Mapping[str, Stored]) -> list[LayerWeights]:
    """Checks every shape, since the kernels do not, and that no tensor of a layer would go unused."""
    left = dict(tensors)
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size

    def take(name: str, *shape: int) -> Stored:
        if name not in left or left[name].shape != shape:
            raise UnsupportedByKernels(f"it has no {name} of shape {shape}")
        return left.pop(name)

    def linears(prefix: str, inputs: int, **outputs: int) -> tuple[list[Stored], list[Stored]]:
        biased = any(f"{prefix}.{name}.bias" in left for name in outputs)
        return (
            [take(f"{prefix}.{name}.weight", count, inputs) for name, count in outputs.items()],
            [take(f"{prefix}.{name}.bias", count) for name, count in outputs.items() if biased],
        )

    def layer(name: str) -> LayerWeights:
        attention = f"{name}.self_attn"
        matrices = [
            linears(attention, spec.width, q_proj=queries, k_proj=keys, v_proj=keys),
            linears(attention, queries, o_proj=spec.width),
        ]
        if f"{name}.shared_mlp.input_linear.weight" in left:
            matrices.append(linears(f"{name}.shared_mlp", spec.width, input_linear=2 * spec.mlp_width))
            matrices.append(linears(f"{name}.shared_mlp", spec.mlp_width, output_linear=spec.width))
        else:
            matrices.append(
                linears(f"{name}.mlp", spec.width, gate_proj=spec.mlp_width, up_proj=spec.mlp_width)
            )
            matrices.append(linears(f"{name}.mlp", spec.mlp_width, down_proj=spec.width))
        norms: list[Stored | None] = [
            take(f"{name}.{norm}_layernorm.weight", spec.width) for norm in ("input", "post_attention")
        ]
        head_norms = [f"{attention}.{norm}_norm.weight" for norm in "qk"]
        return LayerWeights(
            matrices, norms + [take(n, spec.head_size) if n in left else None for n in head_norms]
        )

    layers = [layer(f"model.layers.{index}") for index in range(len(spec.rotates))]
    take(FINAL_NORM, spec.width)
    take(EMBEDDINGS, spec.vocabulary_size, spec.width)
    if HEAD in left or not spec.tied:
        take(HEAD, spec.vocabulary_size, spec.width)
    if unused := [name for name in left if not name.endswith("inv_freq")]:
        raise UnsupportedByKernels(f"the kernels have no use for its {unused[0]}")
    return layers
