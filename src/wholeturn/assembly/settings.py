"""Sorts options into the model's, the server's and the engine's, and checks them before anything loads.

An option is taken out of the mapping as it is read. Only what is left at the end can reach vLLM, and
nothing that is left may be another spelling of an option of ours.
"""
# ruff: noqa: RUF009  (`_flag` makes a field)

import contextlib
import dataclasses
import json
import logging
import math
import os
import re
import sys
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from wholeturn.assembly import vllm_flags
from wholeturn.assembly.flags import Options, spelled, to_command_line
from wholeturn.core.errors import SetupError
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Policy
from wholeturn.core.request import OnLimit
from wholeturn.core.source import ModelSource
from wholeturn.engines.local import LocalOptions
from wholeturn.engines.vllm import Launch, Upstream

logger = logging.getLogger(__name__)
_Value = TypeVar("_Value")
_Level = Literal["critical", "error", "warning", "info", "debug"]
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")  # as in vLLM: 1k is 1000 and 1K is 1024


def _flag(default: _Value, meaning: str, both_sides: bool = False) -> _Value:
    return field(default=default, metadata={"help": meaning, "both_sides": both_sides})


@dataclass(frozen=True, slots=True)
class ModelFlags:
    model: str = _flag("", "a hub name or a folder")
    served_model_name: tuple[str, ...] = _flag((), "the names that requests may use", True)
    revision: str | None = _flag(None, "a branch, tag or commit on the hub", True)
    download_dir: str | None = _flag(None, "where hub files are kept", True)
    trust_remote_code: bool = _flag(False, "run code that comes with the model", True)
    tokenizer: str | None = _flag(None, "a hub name or a folder, if not the model's", True)
    tokenizer_revision: str | None = _flag(None, "the tokenizer's branch, tag or commit", True)
    tokenizer_mode: str = _flag("auto", "auto, hf or mistral", True)
    generation_config: str = _flag("auto", "sampling defaults: auto, vllm (neutral) or a folder", True)
    override_generation_config: dict[str, Any] | None = _flag(None, "sampling defaults, as JSON", True)
    chat_template: str | None = _flag(None, "a file, or the template itself")
    default_chat_template_kwargs: dict[str, Any] | None = _flag(None, "the template's variables, as JSON")
    tool_call_parser: str | None = _flag(None, "a family, vLLM's name for it, or a .toml file")
    reasoning_parser: str | None = _flag(None, "vLLM's name for how the model marks its reasoning")
    on_limit: OnLimit = _flag("report", "when the model does not finish: report, accept or truncate")


@dataclass(frozen=True, slots=True)
class EngineFlags:
    engine: Literal["auto", "local", "vllm"] = _flag("auto", "local, or vllm; by default vLLM if it can run")
    upstream: str | None = _flag(None, "the URL, or unix:PATH, of a vLLM that runs our scheduler class")
    upstream_api_key: str | None = _flag(None, "its key; by default $WHOLETURN_UPSTREAM_API_KEY")


@dataclass(frozen=True, slots=True)
class AppFlags:
    api_key: tuple[str, ...] = _flag((), "keys that requests may bring; by default $VLLM_API_KEY")
    allowed_origins: tuple[str, ...] = _flag((), "origins that browsers may call from, as a JSON list")
    root_path: str = _flag("", "the prefix under which a proxy serves us")
    log_level: _Level = _flag("info", "critical, error, warning, info or debug")


@dataclass(frozen=True, slots=True)
class ListenFlags:
    host: str = _flag("127.0.0.1", "the address to listen on")
    port: Annotated[int, Field(ge=0, le=65535)] = _flag(8000, "the port; 0 picks a free one")
    uds: str | None = _flag(None, "listen on this Unix socket instead")
    ssl_certfile: str | None = _flag(None, "serve HTTPS with this certificate")
    ssl_keyfile: str | None = _flag(None, "the certificate's private key")
    ssl_ca_certs: str | None = _flag(None, "authorities that sign clients' certificates")
    ssl_cert_reqs: Annotated[int, Field(ge=0, le=2)] = _flag(
        0, "clients' certificates: 1 optional, 2 required"
    )
    ssl_ciphers: str | None = _flag(None, "an OpenSSL cipher list, for TLS 1.2")
    uvicorn_log_level: _Level | Literal["trace"] = _flag("info", "the level of the HTTP server's log")
    disable_uvicorn_access_log: bool = _flag(False, "log no line for each request")
    disable_access_log_for_endpoints: str = _flag("", "paths to leave out of that log, with commas between")
    hf_token: str | bool = _flag(False, "a token for the hub; by default $HF_TOKEN")


@dataclass(frozen=True, slots=True)
class Settings:
    source: ModelSource
    names: tuple[str, ...]
    on_limit: OnLimit
    limits: Limits
    engine: LocalOptions | Launch | Upstream
    policy: Policy


def flag_name(option: dataclasses.Field[Any]) -> str:
    return option.name.replace("_", "-")


def _flag_names(*groups: Any) -> set[str]:
    return {flag_name(option) for group in groups for option in dataclasses.fields(group)}


_LIMIT_ALIASES = {"sse-keep-alive-interval": "keep-alive-s", "shutdown-timeout": "drain-timeout-s"}
_HTTP = _flag_names(AppFlags, ListenFlags)
OURS = frozenset(
    {"config", "help", *_HTTP, *_LIMIT_ALIASES, *_flag_names(ModelFlags, EngineFlags, Limits, Policy)}
    | {*vllm_flags.ALWAYS_ON, *vllm_flags.NO_EFFECT, *vllm_flags.REFUSED}
)


def take(options: Options, group: type[_Value]) -> _Value:
    """Take a dataclass's fields out of `options`."""
    values = {}
    for option in dataclasses.fields(group):  # type: ignore[arg-type]
        if (value := _pop(options, name := flag_name(option))) is not None:
            values[option.name] = _convert(name, value, option.type)
    return group(**values)


def take_app_flags(options: Options) -> AppFlags:
    if isinstance(level := options.get("log-level"), str):
        options["log-level"] = level.lower()
    flags = take(options, AppFlags)
    if not all(key.strip() for key in flags.api_key):
        raise SetupError("--api-key is empty: if it comes from a variable, that variable is not set")
    key = os.environ.get("VLLM_API_KEY")
    return dataclasses.replace(flags, api_key=(key,)) if key and not flags.api_key else flags


def read_settings(options: Options) -> Settings:
    """A caller that serves HTTP takes its own flags out first."""
    options = dict(options)
    _settle_vllms_front_end(options)
    flags, limits, chosen = take(options, ModelFlags), _take_limits(options), take(options, EngineFlags)
    policy = take(options, Policy)
    if policy.loop_tokens < 0:
        raise SetupError("--loop-tokens must be a number of tokens, or 0 to turn the check off")
    _refuse_other_spellings(options)
    if not flags.model:
        raise SetupError("give a model: a hub name or a folder")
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
    engine: LocalOptions | Launch | Upstream
    if chosen.upstream is not None:
        engine = _upstream(chosen, options)
    elif chosen.upstream_api_key:
        raise SetupError("--upstream-api-key needs --upstream")
    elif chosen.engine == "vllm" or (chosen.engine == "auto" and _vllm_can_run()):
        engine = _launch(flags, options)
    else:
        engine = _embedded(options)
    return Settings(source, flags.served_model_name or (flags.model,), flags.on_limit, limits, engine, policy)


def count(options: Options, name: str) -> int | None:
    """A positive number among vLLM's flags, which stays where it is."""
    value = options.get(name)
    return None if value is None else int(_convert(name, value, Annotated[int, Field(ge=1)]))


def _settle_vllms_front_end(options: Options) -> None:
    if outputs := _pop(options, "structured-outputs-config"):
        outputs = _convert("structured-outputs-config", outputs, dict[str, Any])
        for key in ("disable_additional_properties", "reasoning_parser_plugin"):
            if outputs.get(key):
                raise SetupError(f"--structured-outputs-config: {key} is not supported as a server's setting")
        if parser := outputs.pop("reasoning_parser", None):
            options.setdefault("reasoning-parser", parser)
        options["structured-outputs-config"] = outputs
    for name in vllm_flags.ALWAYS_ON:
        if _pop(options, name) is False:
            logger.warning("--%s cannot be turned off", name)
    for name, reason in vllm_flags.NO_EFFECT.items():
        if _pop(options, name):
            logger.warning("--%s has no effect: %s", name, reason)
    for name, advice in vllm_flags.REFUSED.items():
        if _pop(options, name) not in (None, False):
            raise SetupError(f"--{name} is not supported: {advice}")


def _opposite(name: str) -> str:
    """vLLM takes --disable-x for --no-enable-x, and the reverse."""
    return re.sub(r"^(en|dis)able-", lambda found: "disable-" if found[1] == "en" else "enable-", name)


def _refuse_other_spellings(options: Options) -> None:
    """vLLM completes abbreviations, so `--api-k` would put the key on the private socket."""
    for name in options:
        stem = name.partition(".")[0]
        if stem in _HTTP:
            raise SetupError(f"--{stem} is a setting of `wholeturn serve`, and does not apply here")
        spellings = (spelling for ours in sorted(OURS) for spelling in (ours, _opposite(ours)))
        if meant := [spelling for spelling in spellings if spelling.startswith(stem)]:
            raise SetupError(
                f"write {spelled(name)} in full: it may mean --{', --'.join(dict.fromkeys(meant))}"
            )


def _take_limits(options: Options) -> Limits:
    for theirs, ours in _LIMIT_ALIASES.items():
        if (value := options.pop(theirs, 0)) not in (0, "0"):  # 0 is vLLM's default
            options.setdefault(ours, value)
    limits = take(options, Limits)
    for option in dataclasses.fields(limits):
        if not 0 < (value := getattr(limits, option.name)) < math.inf:
            raise SetupError(f"--{flag_name(option)} must be a positive number, not {value}")
    return limits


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


def _launch(flags: ModelFlags, options: Options) -> Launch:
    if find_spec("vllm") is None:
        raise SetupError("--engine vllm needs vLLM: install wholeturn with its `vllm` extra")
    if "drafts" in options:
        raise SetupError("--drafts belongs to the embedded engine; vLLM's flag is --speculative-config")
    shared = {
        flag_name(option): value
        for option in dataclasses.fields(flags)
        if option.metadata["both_sides"] and (value := getattr(flags, option.name)) != option.default
    }
    sequences = count(options, "max-num-seqs")
    return Launch(
        (os.path.expanduser(flags.model), *to_command_line(shared | options)),
        sequences and sequences * (count(options, "data-parallel-size") or 1),
    )


def _upstream(chosen: EngineFlags, options: Options) -> Upstream:
    url = chosen.upstream or ""
    if chosen.engine == "local":
        raise SetupError("--upstream attaches to vLLM, so it cannot go with --engine local")
    if not url.startswith("unix:"):
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or "@" in parts.netloc:
            raise SetupError("--upstream takes http://HOST:PORT, https://HOST:PORT or unix:PATH")
    if left := [name for name in options if name != "max-num-seqs"]:
        raise SetupError(f"with --upstream, give {', '.join(map(spelled, left))} to that vLLM instead")
    key = chosen.upstream_api_key or os.environ.get("WHOLETURN_UPSTREAM_API_KEY")
    return Upstream(url, key, count(options, "max-num-seqs"))


def _vllm_can_run() -> bool:
    """Judged from outside, since asking vLLM means importing torch. Its default build needs a GPU."""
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


def _pop(options: Options, name: str) -> Any:
    """An option's value, with dotted flags such as `--name.key value` merged into it."""
    value = options.pop(name, None)
    if (opposite := _opposite(name)) in options:
        value = not options.pop(opposite)
    for dotted in [key for key in options if key.startswith(f"{name}.")]:
        inner = value = _convert(name, value or {}, dict[str, Any])
        *path, last = dotted.split(".")[1:]
        for key in path:
            inner[key] = inner = dict(inner[key]) if isinstance(inner.get(key), dict) else {}
        leaf = options.pop(dotted)
        if last.endswith("+"):
            last, leaf = last[:-1], str(leaf).split(",")
        inner[last] = _json_or_text(leaf)
    return value


def _json_or_text(value: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(value)
    return value


def _convert(name: str, value: Any, kind: Any) -> Any:
    kinds = {
        get_origin(part) or part
        for part in (kind, *get_args(kind))
        if isinstance(part, type) or get_origin(part)
    }
    if value is True and bool not in kinds:
        raise SetupError(f"--{name} needs a value")
    if dict in kinds or (tuple in kinds and name not in vllm_flags.LISTS):
        value = _json_or_text(value)
    if tuple in kinds and not isinstance(value, list | tuple):
        value = [value]
    if int in kinds and isinstance(value, str) and (size := _SIZE.fullmatch(value)):
        value = int(
            float(size[1]) * (1024 if size[2].isupper() else 1000) ** ("kmg".index(size[2].lower()) + 1)
        )
    try:
        return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValidationError as error:
        reason = "it takes a JSON object" if dict in kinds else error.errors()[0]["msg"].lower()
        shown = "" if "key" in name or "token" in name else f" {value!r}"
        raise SetupError(f"--{name}{shown}: {reason}") from None
