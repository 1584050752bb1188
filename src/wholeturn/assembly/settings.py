"""Sorts options into the model's, the server's and the engine's, and checks them before anything loads.

An option is taken out of the mapping as it is read. Only what is left at the end can reach vLLM, and
nothing that is left may be another spelling of an option of ours.
"""

import dataclasses
import logging
import math
import os
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from wholeturn.assembly import vllm_flags
from wholeturn.assembly.choosing import EngineChoice, choose_engine, runs_on_llama
from wholeturn.assembly.flags import Options, spelled
from wholeturn.assembly.groups import AppFlags, EngineFlags, ListenFlags, ModelFlags
from wholeturn.assembly.llama_flags import take_llama_flags
from wholeturn.assembly.values import convert, flag_name, opposite, pop, take
from wholeturn.core.errors import SetupError
from wholeturn.core.http import HttpOptions, StoreOptions
from wholeturn.core.limits import Limits
from wholeturn.core.media import MediaOptions
from wholeturn.core.policy import Policy
from wholeturn.core.request import OnLimit
from wholeturn.core.source import ModelSource
from wholeturn.engines.local import LocalOptions

logger = logging.getLogger(__name__)
_Group = TypeVar("_Group")
_HOST = re.compile(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*")  # a name, or an IP address
_STALL_MARGIN_S = 30  # so that vLLM's own limit on a step comes first
_EMBEDDED_STALL_S = 120.0  # its steps are small


@dataclass(frozen=True, slots=True)
class Settings:
    """The checked options that a service is built from."""

    source: ModelSource
    names: tuple[str, ...]
    on_limit: OnLimit
    limits: Limits
    engine: EngineChoice
    policy: Policy
    media: MediaOptions
    traces_endpoint: str | None = None


def _flag_names(*groups: Any) -> set[str]:
    return {flag_name(option) for group in groups for option in dataclasses.fields(group)}


_LIMIT_ALIASES = {"sse-keep-alive-interval": "keep-alive-s", "shutdown-timeout": "drain-timeout-s"}
_HTTP = _flag_names(AppFlags, ListenFlags, StoreOptions)
OURS = frozenset(
    {
        "config",
        "help",
        *_HTTP,
        *_LIMIT_ALIASES,
        *_flag_names(ModelFlags, EngineFlags, Limits, Policy, MediaOptions),
    }
    | {*vllm_flags.ALWAYS_ON, *vllm_flags.NO_EFFECT, *vllm_flags.REFUSED}
)


def take_app_flags(options: Options) -> AppFlags:
    if isinstance(level := options.get("log-level"), str):
        options["log-level"] = level.lower()
    given, flags = "api-key" in options, take(options, AppFlags)
    if (given and not flags.api_key) or not all(key.strip() for key in flags.api_key):
        raise SetupError("--api-key is empty: if it comes from a variable, that variable is not set")
    key = os.environ.get("VLLM_API_KEY")
    if key == "" and not flags.api_key:
        logger.warning("VLLM_API_KEY is set but empty, so requests need no key")
    return dataclasses.replace(flags, api_key=(key,)) if key and not flags.api_key else flags


def take_http_options(options: Options, app: AppFlags) -> HttpOptions:
    if options.get("store") is False:  # YAML's reading of `off`, in Ray's files too
        options["store"] = "off"
    store = _positive(take(options, StoreOptions))
    return HttpOptions(
        app.api_key,
        app.allowed_origins,
        app.root_path,
        store,
        app.page,
        app.allowed_hosts,
        app.return_tokens_as_token_ids,
    )


def read_settings(options: Options, keyed: bool = False) -> Settings:
    """Check and group the options. A caller that serves HTTP takes its own flags out first.

    `keyed` says that requests will bring API keys.
    """
    options = dict(options)
    _settle_vllms_front_end(options)
    has_stall_limit = options.get("stall-timeout-s") is not None
    flags, limits, chosen = take(options, ModelFlags), _take_limits(options), take(options, EngineFlags)
    policy, media = take(options, Policy), _take_media(options)
    if policy.loop_tokens < 0:
        raise SetupError("--loop-tokens must be a number of tokens, or 0 to turn the check off")
    _refuse_other_spellings(options, abbreviations=not (on_llama := runs_on_llama(flags, chosen)))
    if not flags.model:
        raise SetupError("give a model: a hub name, a folder or a GGUF file")
    if on_llama:
        flags = take_llama_flags(options, flags)
    source = ModelSource(
        flags.model,
        flags.revision,
        flags.download_dir,
        flags.trust_remote_code,
        flags.tokenizer,
        flags.tokenizer_revision,
        flags.tokenizer_mode,
        flags.chat_template,
        flags.default_chat_template_kwargs or {},
        flags.generation_config,
        flags.override_generation_config or {},
        flags.tool_call_parser,
        flags.reasoning_parser,
    )
    engine = choose_engine(flags, chosen, media, options, keyed)
    return Settings(
        source,
        flags.served_model_name or (flags.model,),
        flags.on_limit,
        limits if has_stall_limit else dataclasses.replace(limits, stall_timeout_s=_usual_stall_s(engine)),
        engine,
        policy,
        media,
        flags.otlp_traces_endpoint,
    )


def _settle_vllms_front_end(options: Options) -> None:
    if outputs := pop(options, "structured-outputs-config"):
        outputs = convert("structured-outputs-config", outputs, dict[str, Any])
        for key in ("disable_additional_properties", "reasoning_parser_plugin"):
            if outputs.get(key):
                raise SetupError(f"--structured-outputs-config: {key} is not supported as a server's setting")
        if parser := outputs.pop("reasoning_parser", None):
            options.setdefault("reasoning-parser", parser)
        options["structured-outputs-config"] = outputs
    for name in vllm_flags.ALWAYS_ON:
        if pop(options, name) is False:
            logger.warning("--%s cannot be turned off", name)
    for name, reason in vllm_flags.NO_EFFECT.items():
        if pop(options, name):
            logger.warning("--%s has no effect: %s", name, reason)
    for name, advice in vllm_flags.REFUSED.items():
        if pop(options, name) not in (None, False):
            raise SetupError(f"--{name} is not supported: {advice}")


def _refuse_other_spellings(options: Options, abbreviations: bool) -> None:
    """Refuse abbreviations of our flags. vLLM would complete them, so `--api-k` would guard only vLLM."""
    for name in options:
        stem = name.partition(".")[0]
        if stem in _HTTP:
            raise SetupError(f"--{stem} is a setting of `wholeturn serve`, and does not apply here")
        spellings = (spelling for ours in sorted(OURS) for spelling in (ours, opposite(ours)))
        if abbreviations and (meant := [spelling for spelling in spellings if spelling.startswith(stem)]):
            raise SetupError(
                f"write {spelled(name)} in full: it may mean --{', --'.join(dict.fromkeys(meant))}"
            )


def _take_media(options: Options) -> MediaOptions:
    media = take(options, MediaOptions)
    if type(media.max_images) is not int or media.max_images < 0:
        raise SetupError('--limit-mm-per-prompt takes a count of images, such as {"image": 4}')
    if (folder := media.allowed_local_media_path) and not os.path.isdir(os.path.expanduser(folder)):
        raise SetupError(f"--allowed-local-media-path {folder} is not a folder")
    for domain in media.allowed_media_domains:
        if not _HOST.fullmatch(domain):
            raise SetupError(
                f"--allowed-media-domains takes whole host names, such as images.example.com, not {domain!r}"
            )
    return media


def _take_limits(options: Options) -> Limits:
    for theirs, ours in _LIMIT_ALIASES.items():
        if (value := options.pop(theirs, 0)) not in (0, "0"):  # 0 is vLLM's default
            options.setdefault(ours, value)
    return _positive(take(options, Limits))


def _usual_stall_s(engine: EngineChoice) -> float:
    """vLLM and SGLang allow a step 300 s, and one of llama-server's can take as long on a CPU."""
    if isinstance(engine, LocalOptions):
        return _EMBEDDED_STALL_S
    step_s = os.environ.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "")
    return int(step_s) + _STALL_MARGIN_S if step_s.isdecimal() else Limits().stall_timeout_s


def _positive(group: _Group) -> _Group:
    for option in dataclasses.fields(group):  # type: ignore[arg-type]
        value = getattr(group, option.name)
        may_be_zero = value == 0 and option.name == "unready_s"
        if option.type in (int, float) and not (0 < value < math.inf or may_be_zero):
            raise SetupError(f"--{flag_name(option)} must be a positive number, not {value}")
    return group
