"""Reads a model's small files into one value that can be sent to a worker process."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from wholeturn.core.errors import RequestError, SetupError
from wholeturn.core.request import Chat, RawPrompt, Sampling
from wholeturn.core.source import ModelSource
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.formats.catalog import families
from wholeturn.formats.layout import Layout
from wholeturn.formats.learning.samples import Rendered
from wholeturn.formats.learning.turns import Tokens
from wholeturn.model.bounded import WorkerFailed, run_bounded
from wholeturn.model.choosing import Evidence, FormatChoice, Origin, choose_format
from wholeturn.model.files import model_folder, read_config, read_json
from wholeturn.model.images import find_placeholder
from wholeturn.model.mistral import MistralTokenizer
from wholeturn.model.probe import TemplateProbe, probe_template
from wholeturn.model.prompts import MistralPrompts, TemplatePrompts
from wholeturn.model.template import Template
from wholeturn.model.template_source import choose_template
from wholeturn.model.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)
_GARBLES = "The chat template garbles the arguments of past calls, so wholeturn writes those itself"
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
_NEUTRAL |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True, eq=False)
class Model:
    """Everything about a model but its weights."""

    tokenizer: Tokenizer
    prompts: TemplatePrompts | MistralPrompts | None  # None: a base model, with no chat template
    layout: Layout
    end_ids: tuple[int, ...]
    sampling: Sampling
    max_new_tokens: int | None = None  # for a request that sets no limit
    token_cap: int | None = None  # for every request
    origin: Origin = "bundled"  # of the format
    image_placeholder: int | None = None  # None: it reads only text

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
        return self.prompts.render(prompt).tokens


def load_model(source: ModelSource) -> Model:
    folder = model_folder(source)
    tokenizer = load_tokenizer(source, folder)
    control, config = tokenizer.vocabulary.control, read_config(folder)
    shipped = read_json(folder / "generation_config.json")
    ends = [tokenizer.end_id, *_ids(shipped), *_ids(config)]
    choice, prompts = _format_and_prompts(source, tokenizer, _tokens(control, ends), folder)
    format = choice.format
    garbles = prompts and prompts.capabilities.writes_other_calls and not format.taught
    for warning in choice.warnings or ([_GARBLES] if garbles else []):
        logger.warning(warning)
    ends += map(control.get, format.end)
    layout = Layout(format, control)
    # A marker ends a part of the turn, whatever a configuration says: gpt-oss's <|end|> follows reasoning.
    ends = [end for end in ends if end not in layout.markers.symbols]
    end_ids = tuple(dict.fromkeys(end for end in ends if end is not None and end < tokenizer.vocabulary.size))
    if not end_ids:
        raise SetupError(f"{source.model} names no end token in its tokenizer or its configuration")
    settings = _generation_settings(source, shipped)
    sampling: dict[str, Any] = {k: v if settings.get(k) is None else settings[k] for k, v in _NEUTRAL.items()}
    # As in vLLM, the model's own max_new_tokens is a default, and the operator's is a cap.
    operators = source.generation_overrides if source.generation_config in ("auto", "vllm") else settings
    limits = (settings.get("max_new_tokens"), operators.get("max_new_tokens"))
    placeholder = find_placeholder(config, prompts, tokenizer.vocabulary)
    return Model(
        tokenizer, prompts, layout, end_ids, Sampling(**sampling), *limits, choice.origin, placeholder
    )


def _format_and_prompts(
    source: ModelSource, tokenizer: Tokenizer, tokens: Tokens, folder: Path
) -> tuple[FormatChoice, TemplatePrompts | MistralPrompts | None]:
    def choose(template: str, rendered: Rendered | None = None) -> FormatChoice:
        return choose_format(Evidence(template, tokens, rendered), source.format, source.reasoning_parser)

    if isinstance(tokenizer, MistralTokenizer):
        choice = choose(f"mistral-common v{tokenizer.version}")
        return choice, MistralPrompts(tokenizer, choice.format, source.template_kwargs)
    if (template := choose_template(source, tokenizer.template, folder)) is None:
        return choose(""), None
    probe = _probe(template, json.dumps(tokenizer.named_tokens | dict(source.template_kwargs), default=str))
    choice = choose(template, probe.rendered)
    return choice, TemplatePrompts(tokenizer, probe, choice.format, source.template_kwargs)


@lru_cache(maxsize=8)
def _probe(template: str, variables: str) -> TemplateProbe:
    try:
        probe = run_bounded(probe_template, Template(template, json.loads(variables)))
    except WorkerFailed as error:
        raise SetupError(f"the chat template cannot render a short conversation: {error}") from error
    if isinstance(probe, str):
        raise SetupError(f"the chat template {probe}")
    return probe


def evidence_of(model: Model) -> Evidence:
    """What a model's format was chosen by."""
    tokens = _tokens(model.vocabulary.control, model.end_ids)
    if isinstance(model.prompts, TemplatePrompts):
        return Evidence(model.prompts.template.source, tokens, model.prompts.samples)
    return Evidence("", tokens)


def _tokens(control: Mapping[str, int], end_ids: Collection[int | None]) -> Tokens:
    return Tokens(control, [spelling for spelling, token in control.items() if token in end_ids])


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
