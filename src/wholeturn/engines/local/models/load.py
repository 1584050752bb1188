"""From a model's name to a network with its cache.

A Llama-shaped model on a CPU is read straight from its files. Importing torch and transformers would take
longer than all the rest, and a third of a gigabyte, so only the other models pay for that.
"""

import logging
import time
from pathlib import Path

from wholeturn.core.errors import SetupError
from wholeturn.core.limits import MIB
from wholeturn.core.source import ModelSource
from wholeturn.engines.local.encoder_cache import NoVision
from wholeturn.engines.local.models import checkpoint, kernels, machine
from wholeturn.engines.local.models.loaded import (
    KERNEL_DTYPES,
    Loaded,
    SizedNetwork,
    check_context,
    cpu_dtype,
)
from wholeturn.engines.local.models.matrices import Matrices
from wholeturn.engines.local.models.model_config import UnsupportedByKernels, read_model_config
from wholeturn.engines.local.models.native import NativeNetwork
from wholeturn.engines.local.models.weight_cache import WeightCache
from wholeturn.engines.local.network import Vision
from wholeturn.engines.local.options import LocalOptions

logger = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 2048
_CPU_CACHE_BYTES = 512 * MIB  # by default; more if one whole context needs it


def load_network(source: ModelSource, options: LocalOptions) -> tuple[SizedNetwork, int, Vision]:
    """Returns a network that is ready for work, the context length that it serves, and the model's vision."""
    started_s = time.monotonic()
    logger.info("loading %s", source.model)
    try:
        loaded = _load_directly(source, options) or _load_with_torch(source, options)
        network, max_model_len = loaded.network, _allocate(loaded, options)
    except SetupError:
        raise
    except Exception as error:  # transformers, the hub and torch have no common base class
        logger.debug("loading failed", exc_info=True)
        reason = " ".join(str(error).split())[:600]
        raise SetupError(f"cannot load {source.model} as a causal language model: {reason}") from error
    logger.info(
        "loaded in %.1f s: %s on %s, %s, context of %d tokens, KV cache of %d tokens",
        *(time.monotonic() - started_s, options.quantization or loaded.dtype, loaded.device),
        *(type(network).__name__, max_model_len, network.block_count * network.block_tokens),
    )
    return network, max_model_len, loaded.vision


def _load_directly(source: ModelSource, options: LocalOptions) -> Loaded | None:
    if options.model_impl != "auto" or not (
        options.device == "cpu" or (options.device == "auto" and not machine.may_have_gpu())
    ):
        return None
    config = checkpoint.read_config(source)
    dtype = cpu_dtype(options, config.get("dtype") or config.get("torch_dtype"))
    if dtype not in KERNEL_DTYPES or (source.trust_remote_code and "auto_map" in config):
        return None
    try:
        spec = read_model_config(config)
        check_context(options, spec.context)
        library, precision = kernels.build(dtype), options.quantization or dtype
        files = checkpoint.weight_files(source)
        cache = WeightCache(files, (config, precision, Path(library._name).name), options.weight_cache_bytes)
        matrices = Matrices(library, precision, machine.threads(), cache.load())
        network = NativeNetwork(spec, checkpoint.map_weights(files), matrices, dtype)
    except (UnsupportedByKernels, kernels.BuildFailed) as reason:
        logger.debug("leaving the model to transformers: %s", reason)
        return None
    if matrices.has_packed:
        cache.save(matrices.packed)
    return Loaded(network, NoVision("it has no vision encoder"), spec.context, dtype)


def _load_with_torch(source: ModelSource, options: LocalOptions) -> Loaded:
    logger.info("importing torch and transformers")
    try:
        from wholeturn.engines.local.models.pretrained import load_pretrained
    except ModuleNotFoundError as error:
        raise SetupError(
            f"the embedded engine needs {error.name}: install wholeturn with its `local` extra, "
            "for example with pip install '.[local]' in a clone"
        ) from error
    return load_pretrained(source, options)


def _allocate(loaded: Loaded, options: LocalOptions) -> int:
    network = loaded.network
    wanted = options.max_model_len or loaded.stated_context or _UNSTATED_CONTEXT
    block_bytes = network.token_bytes * network.block_tokens
    context_blocks = -(-wanted // network.block_tokens)
    if options.kv_cache_memory_bytes:
        blocks = options.kv_cache_memory_bytes // block_bytes
    else:
        if loaded.free_device_bytes is not None:
            blocks = int(0.8 * loaded.free_device_bytes) // block_bytes
        else:
            affordable = (
                context_blocks if options.max_model_len else machine.memory_bytes() // 4 // block_bytes
            )
            blocks = max(_CPU_CACHE_BYTES // block_bytes, min(context_blocks, affordable))
        blocks = min(blocks, context_blocks * (options.max_num_seqs + 1))
    if blocks < (context_blocks if options.max_model_len else 1):
        raise SetupError(
            f"a context of {wanted} tokens needs a KV cache of {context_blocks * block_bytes} bytes: "
            "raise --kv-cache-memory-bytes, or lower --max-model-len"
        )
    network.allocate(blocks)
    if blocks < context_blocks:
        wanted = blocks * network.block_tokens
        logger.warning("the context is cut to %d tokens to fit; see --kv-cache-memory-bytes", wanted)
    return wanted
