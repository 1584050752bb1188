"""A request's prompt as tokens, and where in a turn it leaves the model."""

from dataclasses import dataclass, replace

from wholeturn.conversation.images import unseen, with_images
from wholeturn.core.job import PlacedImage
from wholeturn.core.request import Chat, ImageInput, RawPrompt, Request
from wholeturn.core.tenancy import TENANT
from wholeturn.formats.layout import Start
from wholeturn.model.loading import Model
from wholeturn.model.prompts import Rendering
from wholeturn.model.token_cache import TokenCache
from wholeturn.planning.tool_admission import each_once

_TAIL_TOKENS = 24
_LONG_CHARS = 1 << 17


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request's prompt as tokens, with the state in which it leaves the model."""

    tokens: tuple[int, ...]
    start: Start
    bad_words: tuple[tuple[int, ...], ...] = ()
    warnings: tuple[str, ...] = ()
    unplaced: tuple[ImageInput, ...] = ()  # one for each placeholder, until the service expands those
    images: tuple[PlacedImage, ...] = ()

    @property
    def length(self) -> int:
        return len(self.tokens)


def render_prompt(request: Request, model: Model) -> Prompt:
    """Runs the model's template and tokenizer on the caller's text, so it belongs in a worker."""
    warnings: list[str] = []
    TENANT.set(request.tenant)
    rendering = _render(request.prompt, model, warnings)
    tokens, vocabulary = rendering.tokens, model.vocabulary
    start: Start = "text"
    if isinstance(chat := request.prompt, Chat):
        symbols = model.layout.markers.symbols
        tail = (
            symbols.get(t) or vocabulary.token_bytes[t].decode(errors="replace")
            for t in tokens[-_TAIL_TOKENS:]
        )
        start = model.layout.start_after("".join(tail))
        if chat.continue_final_message and start == "undecided":
            content = chat.messages[-1].content
            reasoning = model.layout.format.reasoning
            left_open = reasoning and content.rfind(reasoning.open[0]) > content.rfind(reasoning.close[0])
            start = "open" if left_open else "text"
    spellings = (
        spelling for word in request.stopping.bad_words for spelling in (word.lstrip(), " " + word.lstrip())
    )
    bad_words = (tuple(model.tokenizer.encode(spelling)) for spelling in spellings if spelling.strip())
    warned = (*warnings, *rendering.warnings)
    return Prompt(tuple(tokens), start, tuple(filter(None, bad_words)), warned, rendering.images)


def _render(source: Chat | RawPrompt, model: Model, warnings: list[str]) -> Rendering:
    if isinstance(source, Chat) and model.prompts:
        chat = replace(source, tools=each_once(source.tools, warnings))
        sees = model.image_placeholder is not None
        return model.prompts.render(chat if sees else with_images(chat, unseen, warnings))
    if isinstance(source, RawPrompt) and isinstance(source.source, str) and len(source.source) > _LONG_CHARS:
        # A tokenizer's time and memory grow faster than one long text does.
        encode = model.tokenizer.encode
        bare, framed = encode("a"), encode("a", source.add_special_tokens)
        at = framed.index(bare[0])
        tokens = TokenCache(model.vocabulary.token_bytes).encode(source.source, encode)
        return Rendering([*framed[:at], *tokens, *framed[at + len(bare) :]])
    return Rendering(model.encode(source))
