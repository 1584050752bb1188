"""llama-server's flags for what wholeturn does itself. Passing them on would have no effect."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from wholeturn.assembly.flags import Options, spelled
from wholeturn.assembly.groups import ModelFlags
from wholeturn.assembly.values import convert
from wholeturn.core.errors import SetupError

_SHARE, _PENALTY = Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=-2, le=2)]
_DEFAULTS: dict[str, tuple[str, Any]] = {  # each one's name in a generation config, and its type
    "temp temperature": ("temperature", Annotated[float, Field(ge=0)]),
    "top-k": ("top_k", int),
    "top-p": ("top_p", _SHARE),
    "min-p": ("min_p", _SHARE),
    "repeat-penalty": ("repetition_penalty", Annotated[float, Field(gt=0)]),
    "presence-penalty": ("presence_penalty", _PENALTY),
    "frequency-penalty": ("frequency_penalty", _PENALTY),
    "-n predict n-predict": ("max_new_tokens", int),
}
_REFUSED = {
    "samplers sampler-seq sampling-seq top-nsigma top-n-sigma typical typical-p repeat-last-n "
    "xtc-probability xtc-threshold dry-multiplier dry-base dry-allowed-length dry-penalty-last-n "
    "dry-sequence-breaker adaptive-target adaptive-decay dynatemp-range dynatemp-exp mirostat mirostat-lr "
    "mirostat-ent": "wholeturn samples as vLLM does, by penalties, temperature, min_p, top_k and top_p",
    "-l logit-bias ignore-eos grammar grammar-file -j json-schema -jf json-schema-file -r reverse-prompt "
    "reasoning-budget-message": "use a request",
    "reasoning-budget": "use a request's thinking_token_budget, or --reasoning off",
    "api-key-file": "use --api-key, or the variable VLLM_API_KEY",
    "ssl-cert-file ssl-key-file": "use --ssl-certfile and --ssl-keyfile",
    "api-prefix": "use --root-path",
}


def take_llama_flags(options: Options, flags: ModelFlags) -> ModelFlags:
    """Take them out of `options`, and return `flags` with their effect. Our own spellings outrank them."""
    if options.get("reasoning-budget") in ("0", 0, "-1", -1):  # no reasoning, or no limit
        options.setdefault("reasoning", "auto" if int(options.pop("reasoning-budget")) else "off")
    for names, advice in _REFUSED.items():
        for name in options.keys() & names.split():
            raise SetupError(f"{spelled(name)} is not supported: {advice}")
    template = _take(options, "chat-template-file", str)
    variables = _take(options, "chat-template-kwargs", dict[str, Any]) or {}
    if (reasoning := _take(options, "-rea reasoning", Literal["on", "off", "auto"])) in ("on", "off"):
        variables["enable_thinking"] = reasoning == "on"
    aliases = _take(options, "-a alias", str)
    return replace(
        flags,
        served_model_name=flags.served_model_name or ((*aliases.split(","), flags.model) if aliases else ()),
        chat_template=flags.chat_template or template,
        default_chat_template_kwargs=variables | (flags.default_chat_template_kwargs or {}),
        override_generation_config=_take_sampling(options) | (flags.override_generation_config or {}),
    )


def _take(options: Options, spellings: str, kind: Any) -> Any:
    given = [
        convert(name.lstrip("-"), options.pop(name), kind) for name in spellings.split() if name in options
    ]
    return given[-1] if given else None


def _take_sampling(options: Options) -> dict[str, Any]:
    defaults = {
        ours: value
        for names, (ours, kind) in _DEFAULTS.items()
        if (value := _take(options, names, kind)) is not None
    }
    if defaults.get("max_new_tokens", 1) < 1:  # its way to say that there is no limit
        del defaults["max_new_tokens"]
    return defaults
