"""Where a model's chat template comes from: the operator, the model's files, or us."""

import json
import logging
import re
from pathlib import Path

from wholeturn.core.errors import SetupError
from wholeturn.core.source import ModelSource
from wholeturn.model.encoder_prompts import encoder_files, trained_wording
from wholeturn.model.files import read_config
from wholeturn.model.huggingface import template_in

logger = logging.getLogger(__name__)
_OURS = Path(__file__).with_name("templates")
# Models that ship a Python encoder and no template. Each has the name of its --tokenizer-mode in vLLM,
# a regex for its architectures and model types, and its files, which are joined.
_ENCODERS = {
    "deepseek_v32": ("deepseek_?v32", ["deepseek_tools", "deepseek_v32"]),
    "deepseek_v41": ("deepseek_?v41", ["deepseek_tools", "deepseek_v41", "deepseek_v4_common"]),
    "deepseek_v4": ("deepseek_?v4", ["deepseek_tools", "deepseek_v4", "deepseek_v4_common"]),
    "kimi_k3": ("kimi_?k3", ["kimi_k3"]),
    "inkling": ("inkling", ["inkling"]),
}


def choose_template(source: ModelSource, shipped: str | None, folder: Path) -> str | None:
    """None: a base model."""
    if source.chat_template is not None:
        return _read_given(source.chat_template)
    if source.tokenizer_mode in _ENCODERS:
        return own_template(source.tokenizer_mode, folder)
    if shipped:
        return shipped
    config = read_config(folder)
    kind = f"{config.get('architectures')} {config.get('model_type')}"
    known = (mode for mode, (sign, _) in _ENCODERS.items() if re.search(sign, kind, re.IGNORECASE))
    mode = next(known, source.format)
    return own_template(mode, folder) if mode in _ENCODERS else None


def own_template(mode: str, folder: Path) -> str:
    body = "".join((_OURS / f"{name}.jinja").read_text(encoding="utf-8") for name in _ENCODERS[mode][1])
    wording = trained_wording(encoder_files(mode, folder))
    if "trained." in body and not wording:
        logger.warning(
            "Neither vLLM nor the model's folder has its encoder, so the prompt describes tools and "
            "reasoning effort in wholeturn's words, not in those that the model was trained on"
        )
    return f"{{%- set trained = {json.dumps(wording, ensure_ascii=False)} -%}}\n{body}"


def _read_given(given: str) -> str:
    if "{%" in given or "{{" in given:
        return given
    file = Path(given).expanduser()
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read --chat-template {given}: {error}") from error
    if not (file.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', text)):
        return text
    try:
        template = template_in(json.loads(text))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SetupError(f"--chat-template {given} is not a JSON object with a template: {error}") from error
    if not template:
        raise SetupError(f'--chat-template {given} is JSON, but has no "chat_template"')
    return template
