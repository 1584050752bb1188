"""From a conversation to the tokens of its prompt."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from wholeturn.conversation.capabilities import TemplateCapabilities
from wholeturn.conversation.documents import with_documents
from wholeturn.conversation.effort import EFFORTS, nearest_effort
from wholeturn.core.errors import RequestError
from wholeturn.core.request import Chat, ImageInput
from wholeturn.formats.description import Format, TaggedArguments
from wholeturn.formats.layout import Layout
from wholeturn.formats.learning.samples import VALUES
from wholeturn.model.escaping import Escaper
from wholeturn.model.history import CUT_HERE, Arrangement, History
from wholeturn.model.huggingface import HuggingFaceTokenizer
from wholeturn.model.mistral import MistralTokenizer
from wholeturn.model.probe import HARD_ARGUMENTS, TemplateProbe
from wholeturn.model.template import Template
from wholeturn.model.token_cache import TokenCache
from wholeturn.model.tool_schemas import SchemaInliner

_OURS = ("messages", "tools", "add_generation_prompt")
_LOOKED_FOR = re.compile(r"""(?:split|startswith)\(['"](<[^'"]+>)['"]""")
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Rendering:
    """A prompt's tokens, with its images and what was mended on the way."""

    tokens: list[int]
    images: tuple[ImageInput, ...] = ()  # in the order of the prompt
    warnings: tuple[str, ...] = ()


class TemplatePrompts:
    """Writes prompts with a Jinja chat template."""

    def __init__(
        self,
        tokenizer: HuggingFaceTokenizer,
        probe: TemplateProbe,
        format: Format,
        default_kwargs: Mapping[str, Any],
    ) -> None:
        source = probe.form.template.source
        self.template = Template(source, tokenizer.named_tokens)
        self.samples = probe.rendered
        self._tokenizer = tokenizer
        self._format = format
        self._default_kwargs = default_kwargs
        vocabulary, text_layout = tokenizer.vocabulary, Layout(format, {})
        # Added tokens such as Gemma's <table> are words, not markup, and keep their ids.
        markup = [
            spelling
            for spelling, token in vocabulary.control.items()
            if token in vocabulary.special or spelling in format.markers or spelling in source
        ]
        words = [
            word
            for word in tokenizer.added
            if word not in vocabulary.control and any(word in marker for marker in format.markers)
        ]
        tags = (
            (format.reasoning.open[0].strip(), format.reasoning.close[0].strip())
            if format.reasoning
            else None
        )
        markup += [tag for tag in _LOOKED_FOR.findall(source) if tag not in words]  # even if it is no token
        self._escaper = Escaper(markup, words, tags)
        self.capabilities = _capabilities(probe, text_layout)
        hides_schemas = self.capabilities.shows_tools and not self.capabilities.shows_schemas
        inliner = SchemaInliner(probe.form.prompt_offering) if hides_schemas else None
        self._history = History(text_layout, self.capabilities, self._escaper, inliner)
        self._cache = TokenCache(vocabulary.token_bytes)

    def render(self, chat: Chat) -> Rendering:
        if taken := [name for name in _OURS if name in chat.template_kwargs]:
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]!r}", "chat_template_kwargs")
        chat = with_documents(chat, self.template.source)
        variables = self._escaper.escape(thinking_switches(chat, self._format, self._default_kwargs))
        effort, efforts = variables.get("reasoning_effort"), self.capabilities.efforts
        # A word that is not on our scale may still be one of the template's own.
        if efforts and isinstance(effort, str) and (effort in EFFORTS or not self.template.quotes(effort)):
            variables["reasoning_effort"] = nearest_effort(effort, efforts)
        variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message

        no_tools: list[Any] | None = [] if self.capabilities.needs_tools else None

        def write(given: Arrangement) -> str:
            return self.template.render(
                variables | {"messages": given.messages, "tools": given.tools or no_tools}
            )

        prompt, given = _first_taken(self._history.arrangements(chat), write, "The model's chat template")
        encode = partial(self._escaper.encode, tokenizer=self._tokenizer)
        return Rendering(
            self._cache.encode(prompt.partition(CUT_HERE)[0], encode), given.images, given.warnings
        )


class MistralPrompts:
    """Writes prompts with mistral-common."""

    def __init__(
        self, tokenizer: MistralTokenizer, format: Format, default_kwargs: Mapping[str, Any]
    ) -> None:
        self.capabilities = TemplateCapabilities(
            late_system=False,
            opens_with_answer=False,
            answers_again=False,
            empty_answers=False,
            text_beside_calls="kept" if tokenizer.version >= 7 else "lost",
        )
        self._tokenizer = tokenizer
        self._format = format
        self._default_kwargs = default_kwargs
        self._history = History(Layout(format, {}), self.capabilities, Escaper())

    def render(self, chat: Chat) -> Rendering:
        chat = with_documents(chat, "")
        effort = thinking_switches(chat, self._format, self._default_kwargs).get("reasoning_effort")

        def write(given: Arrangement) -> list[int]:
            *earlier, last = given.messages
            resume = last["role"] == "assistant" and not last.get("tool_calls")
            if isinstance(last["content"], str):
                last = last | {"content": last["content"].removesuffix(CUT_HERE)}
            return self._tokenizer.encode_chat([*earlier, last], given.tools, effort, resume)

        tokens, given = _first_taken(self._history.arrangements(chat), write, "mistral-common")
        return Rendering(tokens, given.images, given.warnings)


def _capabilities(probe: TemplateProbe, text_layout: Layout) -> TemplateCapabilities:
    """The template is left to write past calls only if it spells their arguments as the format does."""
    format = text_layout.format
    wrapper = format.arguments.wrapper if isinstance(format.arguments, TaggedArguments) else None
    optional = re.compile("|".join([*map(re.escape, wrapper.open + wrapper.close if wrapper else ()), r"\s"]))
    wanted = optional.sub("", text_layout.encoding.write(json.dumps(HARD_ARGUMENTS)))
    one, two = (optional.sub("", prompt) for prompt in probe.hard_calls)
    if wanted in one and not format.taught:
        return replace(probe.with_calls, many_calls=two.count(wanted) >= 2)
    return replace(probe.without_calls, many_calls=format.calls.parallel, writes_other_calls=VALUES[0] in one)


def _first_taken(
    arrangements: Iterable[Arrangement], write: Callable[[Arrangement], _T], who: str
) -> tuple[_T, Arrangement]:
    errors = []
    for arrangement in arrangements:
        try:
            return write(arrangement), arrangement
        except MemoryError:
            raise
        except Exception as error:  # templates raise anything, RecursionError included
            errors.append(error)
    reason = str(errors[0]).encode(errors="ignore").decode()[:500] or type(errors[0]).__name__
    raise RequestError(f"{who} refused this conversation: {reason}", "messages") from errors[0]


def thinking_switches(chat: Chat, format: Format, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables. Families name the same switch three ways, so setting one sets them all."""
    asked = dict(chat.template_kwargs)
    if chat.reasoning_effort is not None:
        asked["reasoning_effort"] = chat.reasoning_effort
    variables = {**defaults, **asked}
    thinking = _wants_thinking(asked)
    thinking = _wants_thinking(defaults) if thinking is None else thinking
    if thinking is not None:
        variables |= {"enable_thinking": thinking, "thinking": thinking}
        if format.reasoning and format.reasoning.only_effort:
            variables["reasoning_effort"] = format.reasoning.only_effort if thinking else "none"
    return variables


def _wants_thinking(variables: Mapping[str, Any]) -> bool | None:
    for name in ("enable_thinking", "thinking"):
        if (switch := variables.get(name)) is not None:
            if not isinstance(switch, int):
                raise RequestError(
                    f"chat_template_kwargs.{name} must be true or false", "chat_template_kwargs"
                )
            return bool(switch)
    effort = variables.get("reasoning_effort")
    return None if effort is None else effort != "none"
