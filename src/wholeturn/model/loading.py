"""Reads a model's small files into one value that can be sent to a worker process."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from wholeturn.core.errors import RequestError, SetupError
from wholeturn.core.request import Chat, RawPrompt, Sampling
from wholeturn.core.source import ModelSource
from wholeturn.formats.catalog import choose_format, families
from wholeturn.formats.layout import Layout
from wholeturn.model.files import model_folder, read_config, read_json
from wholeturn.model.mistral import MistralTokenizer
from wholeturn.model.prompts import MistralPrompts, TemplatePrompts
from wholeturn.model.template import Template
from wholeturn.model.tokenizer import Tokenizer, load_tokenizer
from wholeturn.model.vocabulary import Vocabulary

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True, eq=False)
class Model:
    tokenizer: Tokenizer
    prompts: TemplatePrompts | MistralPrompts | None  # None: a base model, with no chat template
    layout: Layout
    end_ids: tuple[int, ...]
    sampling: Sampling
    max_new_tokens: int | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary

    @cached_property
    def raw_layout(self) -> Layout:
        """For a raw prompt, whose continuation has no markup."""
        return Layout(families()["generic"].model_copy(update={"reasoning": None}), {})

    def layout_for(self, chat: bool) -> Layout:
        return self.layout if chat else self.raw_layout

    def encode(self, prompt: Chat | RawPrompt) -> list[int]:
        if isinstance(prompt, RawPrompt):
            if isinstance(prompt.source, str):
                return self.tokenizer.encode(prompt.source, prompt.add_special_tokens)
            return list(prompt.source)
        if self.prompts is None:
            raise RequestError(
                "This model has no chat template: use /v1/completions, or serve it with --chat-template",
                "messages",
            )
        return self.prompts.encode(prompt)


def load_model(source: ModelSource) -> Model:
    folder = model_folder(source)
    tokenizer = load_tokenizer(source, folder)
    control = tokenizer.vocabulary.control
    prompts: TemplatePrompts | MistralPrompts | None
    if isinstance(tokenizer, MistralTokenizer):
        evidence = f"mistral-common v{tokenizer.version}"
        format = choose_format(evidence, control, source.format, source.reasoning_parser)
        prompts = MistralPrompts(tokenizer, format, source.template_kwargs)
    else:
        template = _read_template(source.chat_template) or tokenizer.template
        format = choose_format(template or "", control, source.format, source.reasoning_parser)
        prompts = (
            TemplatePrompts(tokenizer, _checked(template), format, source.template_kwargs)
            if template
            else None
        )

    shipped = read_json(folder / "generation_config.json")
    ends = [tokenizer.end_id, *_ids(shipped), *_ids(read_config(folder)), *map(control.get, format.end)]
    layout = Layout(format, control)
    # A marker ends a part of the turn, whatever a configuration says: gpt-oss's <|end|> follows reasoning.
    ends = [end for end in ends if end not in layout.markers.symbols]
    end_ids = tuple(dict.fromkeys(end for end in ends if end is not None and end < tokenizer.vocabulary.size))
    if not end_ids:
        raise SetupError(f"{source.model} names no end token in its tokenizer or its configuration")
    settings = _generation_settings(source, shipped)
    sampling: dict[str, Any] = {k: v if settings.get(k) is None else settings[k] for k, v in _NEUTRAL.items()}
    return Model(tokenizer, prompts, layout, end_ids, Sampling(**sampling), settings.get("max_new_tokens"))


def _ids(config: dict[str, Any]) -> list[int | None]:
    ids = config.get("eos_token_id")
    return ids if isinstance(ids, list) else [ids]


def _generation_settings(source: ModelSource, shipped: dict[str, Any]) -> dict[str, Any]:
    match source.generation_config:
        case "auto":
            settings = shipped
        case "vllm":
            settings = {}
        case folder if (file := Path(folder, "generation_config.json")).is_file():
            settings = read_json(file)
        case other:
            raise SetupError(f"--generation-config {other!r} is not auto, vllm or a folder with that file")
    return settings | dict(source.generation_overrides)


def _read_template(given: str | None) -> str | None:
    if given is None or "{%" in given or "{{" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read --chat-template {given}: {error}") from error


def _checked(template: str) -> str:
    try:
        _ = Template(template, {}).compiled
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"the chat template is not valid Jinja, at line {error.lineno}: {error}") from error
    return template
