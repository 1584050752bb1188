"""Chooses the engine, and gives it the options that no other group of flags has taken."""

import dataclasses
import os
import re
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec

from wholeturn.assembly import vllm_flags
from wholeturn.assembly.flags import Options, spelled, to_command_line
from wholeturn.assembly.groups import EngineFlags, ModelFlags
from wholeturn.assembly.values import count, flag_name, take
from wholeturn.core.errors import SetupError
from wholeturn.core.media import MediaOptions
from wholeturn.core.urls import api_base
from wholeturn.engines.http import Upstream
from wholeturn.engines.llama import HOW_TO_INSTALL, PROGRAM, LlamaLaunch
from wholeturn.engines.local import LocalOptions
from wholeturn.engines.vllm import VllmLaunch
from wholeturn.model.gguf import is_gguf

EngineChoice = LocalOptions | VllmLaunch | LlamaLaunch | tuple[Upstream, ...]


def runs_on_llama(flags: ModelFlags, chosen: EngineFlags) -> bool:
    return not chosen.upstream and (
        chosen.engine == "llama" or (chosen.engine == "auto" and is_gguf(flags.model))
    )


def choose_engine(
    flags: ModelFlags, chosen: EngineFlags, media: MediaOptions, options: Options, keyed: bool
) -> EngineChoice:
    if chosen.upstream:
        urls = [url.strip() for given in chosen.upstream for url in given.split(",")]
        return tuple(dict.fromkeys(_upstream(url, chosen, options) for url in urls))
    if chosen.upstream_api_key:
        raise SetupError("--upstream-api-key needs --upstream")
    if runs_on_llama(flags, chosen):
        return _llama(flags, options, keyed)
    if chosen.engine == "vllm" or (chosen.engine == "auto" and _vllm_can_run()):
        return _vllm(flags, media, options)
    if is_gguf(flags.model):
        raise SetupError("the embedded engine does not read GGUF files: leave out --engine local")
    return _embedded(options)


def _llama(flags: ModelFlags, options: Options, keyed: bool) -> LlamaLaunch:
    if not is_gguf(flags.model):
        raise SetupError("llama-server needs a GGUF file: give its path, or OWNER/REPO:QUANT on the hub")
    if (program := shutil.which(PROGRAM)) is None:
        raise SetupError(f"a GGUF model runs on {PROGRAM}, which was not found. {HOW_TO_INSTALL}")
    if options.get("max-model-len") in ("auto", "-1", -1):
        del options["max-model-len"]
    theirs: Options = {}
    if context := count(options, "max-model-len"):
        theirs["ctx-size"] = context + 1  # llama-server never uses the last position
    if sequences := count(options, "max-num-seqs"):
        theirs |= {"parallel": sequences, "kv-unified": True}  # or each would get a fraction of the context
    theirs |= {
        name: value for name, value in options.items() if name not in ("max-model-len", "max-num-seqs")
    }
    return LlamaLaunch(program, tuple(to_command_line(theirs)), keyed=keyed)


def _embedded(options: Options) -> LocalOptions:
    if options.get("max-model-len") in ("auto", "-1", -1):
        del options["max-model-len"]
    embedded = take(options, LocalOptions)
    if left := [
        name for name, value in options.items() if value not in vllm_flags.EMBEDDED_MEETS.get(name, ())
    ]:
        raise SetupError(
            f"the embedded engine cannot honour {', '.join(map(spelled, left))}. "
            "If that is vLLM's, use --engine vllm; otherwise see --help"
        )
    if find_spec("torch") is None:
        raise SetupError("no engine is installed: install wholeturn with its `local` or `vllm` extra")
    return embedded


def _vllm(flags: ModelFlags, media: MediaOptions, options: Options) -> VllmLaunch:
    if find_spec("vllm") is None:
        raise SetupError("--engine vllm needs vLLM: install wholeturn with its `vllm` extra")
    if "drafts" in options:
        raise SetupError("--drafts belongs to the embedded engine; vLLM's flag is --speculative-config")
    shared = {
        flag_name(option): value
        for option in dataclasses.fields(flags)
        if option.metadata.get("for_vllm") and (value := getattr(flags, option.name)) != option.default
    }
    # vLLM sizes its memory by these flags. It needs no allowed domains, since we hand it only bytes.
    sizes = {
        "limit-mm-per-prompt": media.limit_mm_per_prompt,
        "language-model-only": media.language_model_only,
    }
    shared |= {name: value for name, value in sizes.items() if value}
    sequences = count(options, "max-num-seqs")
    return VllmLaunch(
        (os.path.expanduser(flags.model), *to_command_line(shared | options)),
        sequences and sequences * (count(options, "data-parallel-size") or 1),
        images=media.max_images > 0 and _vllm_release() >= (0, 35),
    )


def _upstream(url: str, chosen: EngineFlags, options: Options) -> Upstream:
    if chosen.engine == "local":
        raise SetupError(
            "--upstream attaches to a server that already runs, so it cannot go with --engine local"
        )
    if not url.startswith("unix:"):
        try:
            url = api_base(url).removesuffix("/v1")
        except ValueError:
            url = ""
        if not url or "@" in url:  # a key there would reach the logs
            raise SetupError("--upstream takes http://HOST:PORT, https://HOST:PORT or unix:PATH")
    if left := [name for name in options if name != "max-num-seqs"]:
        raise SetupError(f"with --upstream, give {', '.join(map(spelled, left))} to that server instead")
    key = (chosen.upstream_api_key or os.environ.get("WHOLETURN_UPSTREAM_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError("the upstream's key holds a character that cannot stand in a header")
    return Upstream(url, key or None, count(options, "max-num-seqs"))


def _vllm_release() -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("vllm"))[:2]))
    except metadata.PackageNotFoundError:  # a checkout that is only on the path
        return ()


def _vllm_can_run() -> bool:
    """Whether the installed vLLM has a device to run on. Asking vLLM itself would import torch."""
    try:
        build = metadata.version("vllm").partition("+")[2]
    except metadata.PackageNotFoundError:
        return False
    return bool(
        re.search("cpu|tpu|xpu", build)
        or sys.platform == "darwin"
        or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
        or metadata.entry_points(group="vllm.platform_plugins")
        or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    )
