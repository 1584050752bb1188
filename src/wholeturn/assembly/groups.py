"""Our own flags, as dataclasses. A field's name is its flag, and its type says what that takes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from wholeturn.core.fields import described
from wholeturn.core.request import OnLimit

_Level = Literal["critical", "error", "warning", "info", "debug"]


@dataclass(frozen=True, slots=True)
class ModelFlags:
    """Flags about the model and its files. Those marked `for_vllm` are passed on to vLLM too."""

    model: str = described("", "a hub name, a folder or a GGUF file")
    served_model_name: tuple[str, ...] = described((), "the names that requests may use", for_vllm=True)
    revision: str | None = described(None, "a branch, tag or commit on the hub", for_vllm=True)
    download_dir: str | None = described(None, "where hub files are kept", for_vllm=True)
    trust_remote_code: bool = described(False, "run code that comes with the model", for_vllm=True)
    tokenizer: str | None = described(None, "a hub name or a folder, if not the model's", for_vllm=True)
    tokenizer_revision: str | None = described(None, "the tokenizer's branch, tag or commit", for_vllm=True)
    tokenizer_mode: str = described(
        "auto", "auto, hf, mistral, or an encoder such as deepseek_v4", for_vllm=True
    )
    generation_config: str = described(
        "auto", "sampling defaults: auto, vllm (neutral) or a folder", for_vllm=True
    )
    override_generation_config: dict[str, Any] | None = described(
        None, "sampling defaults, as JSON", for_vllm=True
    )
    chat_template: str | None = described(None, "a file, or the template itself")
    default_chat_template_kwargs: dict[str, Any] | None = described(None, "the template's variables, as JSON")
    tool_call_parser: str | None = described(None, "a family, vLLM's name for it, or a .toml file")
    reasoning_parser: str | None = described(None, "vLLM's name for how the model marks its reasoning")
    otlp_traces_endpoint: str | None = described(None, "where to send OpenTelemetry spans", for_vllm=True)
    on_limit: OnLimit = described("report", "when the model does not finish: report, accept or truncate")


@dataclass(frozen=True, slots=True)
class EngineFlags:
    """Flags that choose the engine."""

    engine: Literal["auto", "local", "vllm", "llama"] = described(
        "auto", "local, vllm or llama; by default llama for GGUF, and else vLLM if it can run"
    )
    upstream: tuple[str, ...] = described(
        (), "the URL, or unix:PATH, of an engine that already runs; repeat it for several"
    )
    upstream_api_key: str | None = described(None, "its key; by default $WHOLETURN_UPSTREAM_API_KEY")


@dataclass(frozen=True, slots=True)
class AppFlags:
    """Flags of the HTTP app, which apply under Ray too."""

    api_key: tuple[str, ...] = described((), "keys that requests may bring; by default $VLLM_API_KEY")
    allowed_origins: tuple[str, ...] = described((), "origins that browsers may call from, as a JSON list")
    allowed_hosts: tuple[str, ...] = described(
        (), "host names of a keyless server on loopback, as a JSON list"
    )
    root_path: str = described("", "the prefix under which a proxy serves us")
    page: bool = described(True, "serve the page for trying requests in a browser")
    return_tokens_as_token_ids: bool = described(False, "by default, spell tokens in logprobs as token_id:ID")
    log_level: _Level = described("info", "critical, error, warning, info or debug")
    log_format: Literal["text", "json"] = described("text", "text, or json for one object on each line")


@dataclass(frozen=True, slots=True)
class ListenFlags:
    """Flags of the listening socket and of uvicorn, under vLLM's names."""

    host: str = described("127.0.0.1", "the address to listen on")
    port: Annotated[int, Field(ge=0, le=65535)] = described(8000, "the port; 0 picks a free one")
    uds: str | None = described(None, "listen on this Unix socket instead")
    api_server_count: Annotated[int, Field(ge=1, le=256)] = described(1, "front-end processes on that port")
    ssl_certfile: str | None = described(None, "serve HTTPS with this certificate")
    ssl_keyfile: str | None = described(None, "the certificate's private key")
    ssl_ca_certs: str | None = described(None, "authorities that sign clients' certificates")
    ssl_cert_reqs: Annotated[int, Field(ge=0, le=2)] = described(
        0, "clients' certificates: 1 optional, 2 required"
    )
    ssl_ciphers: str | None = described(None, "an OpenSSL cipher list, for TLS 1.2")
    uvicorn_log_level: _Level | Literal["trace"] = described("info", "the level of the HTTP server's log")
    disable_uvicorn_access_log: bool = described(False, "log no line for each request")
    disable_access_log_for_endpoints: str = described(
        "", "paths to leave out of that log, with commas between"
    )
    hf_token: str | bool = described(False, "a token for the hub; by default $HF_TOKEN")
