"""Loads a model with transformers, and chooses its device, its linear layers and its network."""

import gc
import logging
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
)
from transformers.utils import logging as transformers_logging

from wholeturn.core.errors import SetupError
from wholeturn.core.source import ModelSource
from wholeturn.engines.local.encoder_cache import NoVision
from wholeturn.engines.local.models import kernels, linears, machine
from wholeturn.engines.local.models.checkpoint import Weights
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
from wholeturn.engines.local.models.paged import PagedNetwork, UnsupportedByPaging
from wholeturn.engines.local.models.transformers_network import TransformersNetwork
from wholeturn.engines.local.models.vision import TransformersVision, sees
from wholeturn.engines.local.network import Readout, Span, Vision
from wholeturn.engines.local.options import DTYPES, LocalOptions

logger = logging.getLogger(__name__)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_TRIAL_TOKENS = 12
_CPU = torch.device("cpu")


class _NeedsItsWeights(Exception):
    """The model fails once its linear layers are replaced."""


def load_pretrained(source: ModelSource, options: LocalOptions) -> Loaded:
    if not logger.isEnabledFor(logging.INFO) and not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.set_num_threads(min(torch.get_num_threads(), machine.cpu_quota()))
    device = choose_device(options.device)
    model = _load_model(source, options, device)
    stated, dtype = _stated_context(model.config), _name(model.dtype)
    try:
        network = choose_network(model, options, device)
    except _NeedsItsWeights as error:
        if options.quantization:
            raise SetupError(f"{source.model} does not run with --quantization: {error}") from error
        logger.info("this model does not run on our linear layers: %s", error)
        model = _load_model(source, options, device)
        network = choose_network(model, replace(options, model_impl="transformers"), device)
    vision = _load_vision(model, source, options)
    del model
    gc.collect()
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    return Loaded(network, vision, stated, dtype, device.type, free_bytes)


def choose_device(asked: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if asked != "auto" and not present[asked]:
        raise SetupError(f"--device {asked}: torch finds no such device")
    return torch.device(next(filter(present.get, present)) if asked == "auto" else asked)


def choose_network(model: Any, options: LocalOptions, device: torch.device = _CPU) -> SizedNetwork:
    """Takes a model that is on the CPU, and changes it."""
    matrices = _matrices(model, options) if device == _CPU else None
    native = _native_network(model, matrices) if matrices else None
    if native and not sees(model):
        return native
    if native:
        for part in (model.get_decoder(), model.get_output_embeddings()):
            part.to("meta")  # frees their weights; only the vision encoder is still run by torch
    elif matrices:
        linears.pack_for_kernels(model, matrices)
    elif options.quantization:
        linears.quantize_for_torch(model, 4 if options.quantization == "int4" else 8, device)
    repacked = bool(matrices or options.quantization)
    if device != _CPU:
        model.to(device)
    elif options.dtype == "auto" and not _cpu_multiplies(model.dtype):
        (linears.widen if repacked else torch.nn.Module.float)(model)
    if native:
        return native
    try:
        trial = _Trial(model, exact=model.dtype == torch.float32 and not options.quantization)
    except Exception as error:  # whatever the model's own code raises
        if repacked:
            raise _NeedsItsWeights(str(error)) from error
        raise
    try:
        paged = _paged_network(model, trial)
    except UnsupportedByPaging as reason:
        logger.info("no batching, drafts or prefix cache for this model: %s", reason)
    else:
        if device == _CPU and not repacked and model.dtype == torch.float32:  # in bfloat16 it is slower
            linears.pack_for_onednn(model)
        return paged
    stock = TransformersNetwork(model)
    return stock if trial.failure(stock) is None else TransformersNetwork(model, one_by_one=True)


def _matrices(model: Any, options: LocalOptions) -> Matrices | None:
    dtype = _name(model.dtype)
    if options.model_impl != "auto" or dtype not in KERNEL_DTYPES or getattr(model, "is_quantized", False):
        return None
    try:
        return Matrices(kernels.build(dtype), options.quantization or dtype, torch.get_num_threads())
    except kernels.BuildFailed as error:
        logger.warning("install a C compiler with OpenMP, such as gcc, to run much faster (%s)", error)
        return None


def _native_network(model: Any, matrices: Matrices) -> NativeNetwork | None:
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    if not type(decoder).__module__.startswith("transformers.models.") or head is None:
        return None
    try:
        spec = read_model_config(model.config.get_text_config().to_dict())
        tensors = decoder.state_dict(prefix="model.") | head.state_dict(prefix="lm_head.")
        weights = Weights(
            {name: linears.stored(t) for name, t in tensors.items()}, linears.forgetter(*tensors.values())
        )
        return NativeNetwork(spec, weights, matrices, _name(model.dtype))
    except UnsupportedByKernels as reason:
        logger.debug("transformers runs the layers: %s", reason)
        return None


def _paged_network(model: Any, trial: "_Trial") -> PagedNetwork:
    network = PagedNetwork(model)
    if failure := trial.failure(network):
        network.restore()
        raise UnsupportedByPaging(failure)
    return network


class _Trial:
    """Checks that a network, given a text in two pieces and beside another, agrees with the plain model."""

    def __init__(self, model: Any, exact: bool) -> None:
        size = model.get_input_embeddings().weight.shape[0]
        self._tokens = [size * (index + 1) // (2 * _TRIAL_TOKENS) for index in range(_TRIAL_TOKENS)]
        self._tolerance = 0.01 if exact else 0.1
        with torch.inference_mode():
            logits = model(
                input_ids=torch.tensor([self._tokens], device=model.device), use_cache=False
            ).logits
        self._expected = logits[0, _TRIAL_TOKENS // 2 :].float().cpu().numpy()

    def failure(self, network: PagedNetwork | TransformersNetwork) -> str | None:
        tokens, half = self._tokens, _TRIAL_TOKENS // 2
        readouts = [Readout(offset) for offset in range(half)]
        try:
            network.allocate(2)
            network.forward([Span(0, tokens[:half], 0, [0])])
            spans = [Span(1, tokens[::-1], 0, [1]), Span(0, tokens[half:], half, [0], readouts)]
            logits = np.stack(network.forward(spans)[1])
        except Exception as error:  # whatever the model's own code raises
            return str(error)
        finally:
            network.release(0)
            network.release(1)
        agrees = (logits - self._expected).std() <= self._tolerance * self._expected.std()
        return None if agrees else "it keeps state outside its attention"


def _hub_arguments(source: ModelSource) -> tuple[str, dict[str, Any]]:
    folder = Path(source.model).expanduser()
    return str(folder) if folder.is_dir() else source.model, {
        "revision": source.revision,
        "cache_dir": source.download_dir,
        "trust_remote_code": source.trust_remote_code,
    }


def _load_vision(model: Any, source: ModelSource, options: LocalOptions) -> Vision:
    if not sees(model):
        return NoVision("transformers has no vision encoder for it that can run by itself")
    name, where = _hub_arguments(source)
    try:
        processor = AutoProcessor.from_pretrained(name, **where)  # type: ignore[no-untyped-call]
    except (ImportError, OSError, ValueError) as error:  # the model can still read text
        logger.warning(
            "images are refused, since the processor did not load: %s", " ".join(str(error).split())
        )
        return NoVision("its processor did not load, as the server's log explains")
    return TransformersVision(model, processor, options.mm_processor_kwargs or {})


def _load_model(source: ModelSource, options: LocalOptions, device: torch.device) -> Any:
    name, where = _hub_arguments(source)
    config = AutoConfig.from_pretrained(name, **where)
    check_context(options, _stated_context(config))
    dtype = DTYPES.get(options.dtype, "auto")
    if device == _CPU and config.dtype:
        dtype = cpu_dtype(options, _name(config.dtype))
    kinds: list[Any] = [AutoModelForCausalLM]
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        # A checkpoint may have been saved without its vision encoder.
        kinds = [AutoModelForImageTextToText, *kinds[: type(config) in MODEL_FOR_CAUSAL_LM_MAPPING]]
    if getattr(config, "quantization_config", None) and device != _CPU:
        where["device_map"] = device  # FP8 and MXFP4 weights are laid out for the device that they load on
    for kind in kinds:
        model, report = kind.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **where
        )
        if not (missing := sorted(report["missing_keys"])):  # transformers fills them with random numbers
            return model.eval().requires_grad_(False)
    raise SetupError(f"{source.model} is not a whole causal language model: it has no {missing[0]}")


def _stated_context(config: Any) -> int | None:
    text = config.get_text_config()
    return next((length for key in _CONTEXT_KEYS if (length := getattr(text, key, None) or 0) > 0), None)


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Without instructions for bfloat16, torch is several times slower in it than in float32."""
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # private, and only for x86
    return dtype != torch.bfloat16 or bool(has_instructions and has_instructions())


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
