"""Our own flags, as dataclasses. A field's name is its flag, and its type says what that takes."""
# ruff: noqa: RUF009  (`_flag` makes a field)

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from wholeturn.core.request import OnLimit

_Value = TypeVar("_Value")
_Level = Literal["critical", "error", "warning", "info", "debug"]


def _flag(default: _Value, meaning: str, both_sides: bool = False) -> _Value:
    return field(default=default, metadata={"help": meaning, "both_sides": both_sides})


@dataclass(frozen=True, slots=True)
class ModelFlags:
    model: str = _flag("", "a hub name, a folder or a GGUF file")
    served_model_name: tuple[str, ...] = _flag((), "the names that requests may use", True)
    revision: str | None = _flag(None, "a branch, tag or commit on the hub", True)
    download_dir: str | None = _flag(None, "where hub files are kept", True)
    trust_remote_code: bool = _flag(False, "run code that comes with the model", True)
    tokenizer: str | None = _flag(None, "a hub name or a folder, if not the model's", True)
    tokenizer_revision: str | None = _flag(None, "the tokenizer's branch, tag or commit", True)
    tokenizer_mode: str = _flag("auto", "auto, hf, mistral, or an encoder such as deepseek_v4", True)
    generation_config: str = _flag("auto", "sampling defaults: auto, vllm (neutral) or a folder", True)
    override_generation_config: dict[str, Any] | None = _flag(None, "sampling defaults, as JSON", True)
    chat_template: str | None = _flag(None, "a file, or the template itself")
    default_chat_template_kwargs: dict[str, Any] | None = _flag(None, "the template's variables, as JSON")
    tool_call_parser: str | None = _flag(None, "a family, vLLM's name for it, or a .toml file")
    reasoning_parser: str | None = _flag(None, "vLLM's name for how the model marks its reasoning")
    on_limit: OnLimit = _flag("report", "when the model does not finish: report, accept or truncate")


@dataclass(frozen=True, slots=True)
class EngineFlags:
    engine: Literal["auto", "local", "vllm", "llama"] = _flag(
        "auto", "local, vllm or llama; by default llama for GGUF, and else vLLM if it can run"
    )
    upstream: str | None = _flag(None, "the URL, or unix:PATH, of a vLLM or llama-server that already runs")
    upstream_api_key: str | None = _flag(None, "its key; by default $WHOLETURN_UPSTREAM_API_KEY")


@dataclass(frozen=True, slots=True)
class AppFlags:
    api_key: tuple[str, ...] = _flag((), "keys that requests may bring; by default $VLLM_API_KEY")
    allowed_origins: tuple[str, ...] = _flag((), "origins that browsers may call from, as a JSON list")
    root_path: str = _flag("", "the prefix under which a proxy serves us")
    page: bool = _flag(True, "serve the page for trying requests in a browser")
    log_level: _Level = _flag("info", "critical, error, warning, info or debug")


@dataclass(frozen=True, slots=True)
class ListenFlags:
    host: str = _flag("127.0.0.1", "the address to listen on")
    port: Annotated[int, Field(ge=0, le=65535)] = _flag(8000, "the port; 0 picks a free one")
    uds: str | None = _flag(None, "listen on this Unix socket instead")
    api_server_count: Annotated[int, Field(ge=1, le=256)] = _flag(1, "front-end processes on that port")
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
