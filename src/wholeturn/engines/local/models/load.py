"""From a model's name to a network with its cache: choose the device, the precision and the network."""

import gc
import logging
import sys
import time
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
from wholeturn.core.limits import MIB
from wholeturn.core.source import ModelSource
from wholeturn.engines.local.models import kernels, machine
from wholeturn.engines.local.models.native import MODEL_TYPES, NativeNetwork, fits_panels, is_llama_shaped
from wholeturn.engines.local.models.packing import pack_linears
from wholeturn.engines.local.models.paged import PagedNetwork, Unfit
from wholeturn.engines.local.models.stock import StockNetwork
from wholeturn.engines.local.models.vision import NoVision, TransformersVision, sees, text_model
from wholeturn.engines.local.network import Readout, Span, Vision
from wholeturn.engines.local.options import DTYPES, LocalOptions

logger = logging.getLogger(__name__)

AnyNetwork = NativeNetwork | PagedNetwork | StockNetwork

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_UNSTATED_CONTEXT = 2048
_CPU_CACHE_BYTES = 512 * MIB  # by default; more if one whole context needs it
_TRIAL_TOKENS = 12


def load_network(source: ModelSource, options: LocalOptions) -> tuple[AnyNetwork, int, Vision]:
    """Returns a network that is ready for work, the context length that it serves, and the model's vision."""
    started_s = time.monotonic()
    if not logger.isEnabledFor(logging.INFO) and not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    logger.info("loading %s", source.model)
    torch.set_num_threads(min(torch.get_num_threads(), machine.cpu_quota()))
    try:
        model = _load_model(source, options)
        stated, device, dtype = _stated_context(model.config), model.device, _name(model.dtype)
        network = choose_network(model, options)
        vision = _load_vision(model, source, options)
        del model
        gc.collect()
        max_model_len = _allocate(network, options, stated, device)
    except SetupError:
        raise
    except Exception as error:  # transformers, the hub and torch have no common base class
        logger.debug("loading failed", exc_info=True)
        reason = " ".join(str(error).split())[:600]
        raise SetupError(f"cannot load {source.model} as a causal language model: {reason}") from error
    logger.info(
        "loaded in %.1f s: %s on %s, %s, context of %d tokens, KV cache of %d tokens",
        *(time.monotonic() - started_s, options.quantization or dtype, device, type(network).__name__),
        *(max_model_len, network.block_count * network.block_tokens),
    )
    return network, max_model_len, vision


def choose_network(model: Any, options: LocalOptions) -> AnyNetwork:
    separable = sees(model) and model.config.get_text_config().model_type in MODEL_TYPES
    text = text_model(model) if separable else model
    native, on_cpu = None, model.device.type == "cpu"
    if options.model_impl == "auto" and on_cpu and is_llama_shaped(text):
        try:
            library = kernels.build(options.quantization or _name(model.dtype), _name(model.dtype))
        except kernels.BuildFailed as error:
            logger.warning("install a C compiler with OpenMP, such as gcc, to run much faster (%s)", error)
        else:
            if fits_panels(text, library.panel_size()):
                native = NativeNetwork(text, library, int8=options.quantization == "int8")
    if native and not separable:
        return native
    if native:
        text.to("meta")  # frees the decoder's weights; only the vision encoder is still run by torch
    elif options.quantization:
        raise SetupError(
            "--quantization int8 needs the native kernels: a Llama, Mistral or Qwen model in bfloat16 or "
            "float32, a CPU and a C compiler"
        )
    if options.dtype == "auto" and on_cpu and not _cpu_multiplies(model.dtype):
        model.float()
    if native:
        return native
    trial = _Trial(model)
    try:
        return _paged_network(model, trial)
    except Unfit as reason:
        logger.info("no batching, drafts or prefix cache for this model: %s", reason)
    stock = StockNetwork(model)
    return stock if trial.failure(stock) is None else StockNetwork(model, one_by_one=True)


def _paged_network(model: Any, trial: "_Trial") -> PagedNetwork:
    network = PagedNetwork(model)
    if failure := trial.failure(network):
        network.restore()
        raise Unfit(failure)
    if model.device.type == "cpu" and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        pack_linears(model)
    return network


class _Trial:
    """Checks that a network, given a text in two pieces and beside another, agrees with the plain model."""

    def __init__(self, model: Any) -> None:
        size = model.get_input_embeddings().weight.shape[0]
        self._tokens = [size * (index + 1) // (2 * _TRIAL_TOKENS) for index in range(_TRIAL_TOKENS)]
        self._tolerance = 0.01 if model.dtype == torch.float32 else 0.1
        with torch.inference_mode():
            logits = model(
                input_ids=torch.tensor([self._tokens], device=model.device), use_cache=False
            ).logits
        self._expected = logits[0, _TRIAL_TOKENS // 2 :].float().cpu().numpy()

    def failure(self, network: PagedNetwork | StockNetwork) -> str | None:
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


def _whereabouts(source: ModelSource) -> tuple[str, dict[str, Any]]:
    folder = Path(source.model).expanduser()
    return str(folder) if folder.is_dir() else source.model, {
        "revision": source.revision,
        "cache_dir": source.download_dir,
        "trust_remote_code": source.trust_remote_code,
    }


def _load_vision(model: Any, source: ModelSource, options: LocalOptions) -> Vision:
    if not sees(model):
        return NoVision("transformers has no vision encoder for it that can run by itself")
    name, where = _whereabouts(source)
    try:
        processor = AutoProcessor.from_pretrained(name, **where)  # type: ignore[no-untyped-call]
    except (ImportError, OSError, ValueError) as error:  # the model can still read text
        logger.warning(
            "images are refused, since the processor did not load: %s", " ".join(str(error).split())
        )
        return NoVision("its processor did not load, as the server's log explains")
    return TransformersVision(model, processor, options.mm_processor_kwargs or {})


def _load_model(source: ModelSource, options: LocalOptions) -> Any:
    name, where = _whereabouts(source)
    config = AutoConfig.from_pretrained(name, **where)
    stated = _stated_context(config)
    if stated and (options.max_model_len or 0) > stated:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is more than this model's limit of {stated}"
        )
    on_gpu = torch.cuda.is_available()
    dtype = DTYPES.get(options.dtype, "auto")
    if dtype == "auto" and not on_gpu and config.dtype == torch.float16:
        dtype = "float32"
    kinds: list[Any] = [AutoModelForCausalLM]
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        # A checkpoint may have been saved without its vision encoder.
        kinds = [AutoModelForImageTextToText, *kinds[: type(config) in MODEL_FOR_CAUSAL_LM_MAPPING]]
    for kind in kinds:
        model, report = kind.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **where
        )
        if not (missing := sorted(report["missing_keys"])):  # transformers fills them with random numbers
            return model.to("cuda" if on_gpu else "cpu").eval().requires_grad_(False)
    raise SetupError(f"{source.model} is not a whole causal language model: it has no {missing[0]}")


def _allocate(network: AnyNetwork, options: LocalOptions, stated: int | None, device: torch.device) -> int:
    wanted = options.max_model_len or stated or _UNSTATED_CONTEXT
    block_bytes = network.token_bytes * network.block_tokens
    context_blocks = -(-wanted // network.block_tokens)
    if options.kv_cache_memory_bytes:
        blocks = options.kv_cache_memory_bytes // block_bytes
    else:
        if device.type == "cuda":
            blocks = int(0.8 * torch.cuda.mem_get_info(device)[0]) // block_bytes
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


def _stated_context(config: Any) -> int | None:
    text = config.get_text_config()
    return next((length for key in _CONTEXT_KEYS if (length := getattr(text, key, None) or 0) > 0), None)


def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Without instructions for bfloat16, torch is several times slower in it than in float32."""
    return dtype != torch.bfloat16 or torch.cpu._is_avx512_bf16_supported()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
