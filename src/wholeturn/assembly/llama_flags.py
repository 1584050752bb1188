"""llama-server's sampling flags. Each job names its own settings, so passing these on would do nothing."""

from typing import Annotated, Any

from pydantic import Field

from wholeturn.assembly.flags import Options, spelled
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
    "-l logit-bias ignore-eos grammar grammar-file -j json-schema -jf json-schema-file": "use a request",
}


def take_sampling_defaults(options: Options) -> dict[str, Any]:
    """Take them out of `options`, as overrides of the model's generation config."""
    for names, advice in _REFUSED.items():
        for name in options.keys() & names.split():
            raise SetupError(f"{spelled(name)} is not supported: {advice}")
    defaults = {
        ours: convert(name.lstrip("-"), options.pop(name), kind)
        for names, (ours, kind) in _DEFAULTS.items()
        for name in names.split()
        if name in options
    }
    if defaults.get("max_new_tokens", 1) < 1:  # its way to say that there is no limit
        del defaults["max_new_tokens"]
    return defaults
