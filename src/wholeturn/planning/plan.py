"""Everything that is decided about a request before its first token."""

import re
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice

from wholeturn.constraints import JsonChecker
from wholeturn.core.errors import ContextExceeded, RequestError
from wholeturn.core.events import Cause
from wholeturn.core.job import MaskRules
from wholeturn.core.policy import Policy
from wholeturn.core.request import Chat, OnLimit, Request, Sampling
from wholeturn.formats.layout import Layout
from wholeturn.model.loading import Model
from wholeturn.planning.compiling import CompiledConstraint
from wholeturn.planning.prompt import Prompt
from wholeturn.values.passages import Passages

# Beyond the shortest answer, reasoning leaves it a quarter of the budget, up to this.
ANSWER_RESERVE_TOKENS = 1024
_ALTERNATIVES = 20  # the most that vLLM gives by default
_MAX_HINTED_OBJECTS = 256
_INDENTS = re.compile(rb"[\t\r\n]")


@dataclass(frozen=True)
class Plan:
    """A request that has been accepted, with its prompt, its compiled constraint and its budget."""

    request: Request
    model: Model
    compiled: CompiledConstraint
    prompt: Prompt
    max_model_len: int
    on_limit: OnLimit
    adapter: str | None = None
    policy: Policy = Policy()  # noqa: RUF009

    @cached_property
    def chat(self) -> Chat:
        """The request's chat options, which for a raw prompt are the defaults."""
        return self.request.prompt if isinstance(self.request.prompt, Chat) else Chat(())

    @cached_property
    def layout(self) -> Layout:
        return self.model.layout_for(isinstance(self.request.prompt, Chat))

    @cached_property
    def room_tokens(self) -> int:
        return self.max_model_len - self.prompt.length

    @cached_property
    def asked_tokens(self) -> int | None:
        """The request's limit or the model's default, within the operator's cap."""
        limits = (self.request.max_tokens or self.model.max_new_tokens, self.model.token_cap)
        return min(filter(None, limits), default=None)

    @cached_property
    def budget_tokens(self) -> int:
        return min(self.asked_tokens or self.room_tokens, self.room_tokens)

    @cached_property
    def limit(self) -> Cause:
        return "max_tokens" if self.asked_tokens == self.budget_tokens else "context"

    @cached_property
    def reasoning_close(self) -> tuple[int, ...]:
        return tuple(self.encode(self.layout.reasoning_close.spell())) if self.layout.reasoning_close else ()

    @cached_property
    def shortest_tokens(self) -> int:
        return len(self.compiled.shortest.tokens) if self.compiled.shortest else 0

    @cached_property
    def needed_tokens(self) -> int:
        """The least budget that holds a valid turn."""
        closes_reasoning = self.prompt.start == "open" and self.compiled.shortest is not None
        return self.shortest_tokens + (len(self.reasoning_close) if closes_reasoning else 0)

    @cached_property
    def reserve_tokens(self) -> int | None:
        """What must be left when reasoning ends. None: no answer is owed, or none could fit."""
        if self.compiled.answer.free_text or self.needed_tokens > self.budget_tokens:
            return None
        spare = min(self.budget_tokens // 4, ANSWER_RESERVE_TOKENS)
        return len(self.reasoning_close) + self.shortest_tokens + spare

    @cached_property
    def sampling(self) -> Sampling:
        asked = self.request.sampling
        unset = (field.name for field in fields(asked) if getattr(asked, field.name) is None)
        sampling = replace(asked, **{name: getattr(self.model.sampling, name) for name in unset})
        extras = self.request.extras
        return replace(sampling, logprobs=_ALTERNATIVES) if extras.confidence or extras.trace else sampling

    @cached_property
    def indenting_tokens(self) -> tuple[int, ...]:
        """JSON has these only between its values, where it can do without them."""
        spellings = self.model.vocabulary.token_bytes
        return tuple(token for token, spelling in enumerate(spellings) if _INDENTS.search(spelling))

    @cached_property
    def blank_tokens(self) -> frozenset[int]:
        spellings = self.model.vocabulary.token_bytes
        return frozenset(token for token, spelling in enumerate(spellings) if spelling.isspace())

    @cached_property
    def key_hints(self) -> tuple[tuple[str, ...], ...]:
        answer = self.compiled.answer
        checkers = (
            each for each in (answer.content, *answer.tools.values()) if isinstance(each, JsonChecker)
        )
        lists = tuple(
            islice((keys for checker in checkers for keys in checker.key_lists), _MAX_HINTED_OBJECTS)
        )
        return (("name", "arguments"), *lists) if answer.tools else lists

    @cached_property
    def rules(self) -> MaskRules:
        stopping, grammar = self.request.stopping, self.compiled.grammar
        return MaskRules(
            self.model.end_ids,
            grammar.starting(self.prompt.start) if grammar else None,
            min_tokens=self.budget_tokens + 1 if stopping.ignore_eos else stopping.min_tokens,
            allowed_ids=stopping.allowed_token_ids,
            bad_words=self.prompt.bad_words,
            marker_ids=tuple(self.layout.markers.symbols),
            call_endings=self.layout.call_endings if self.compiled.answer.tools else (),
        )

    def wants_marker(self, spelling: str) -> bool:
        """Whether the caller reads this marker out of the content, as one does who explains tools by hand."""
        if not self.request.skip_special_tokens:
            return True
        instructions = (message for message in self.chat.messages if message.role in ("system", "user"))
        is_call_tag = spelling in self.layout.opening_tags | self.layout.closing_tags
        return is_call_tag and not self.chat.tools and any(spelling in each.content for each in instructions)

    @cached_property
    def passages(self) -> Passages:
        """What the caller has said: each message's text, and then that of any documents."""
        if isinstance(prompt := self.request.prompt, Chat):
            documents = (text for each in prompt.documents for text in each.values() if isinstance(text, str))
            return Passages([*(message.content for message in prompt.messages), *documents])
        return Passages([prompt.source if isinstance(prompt.source, str) else self._spelled(prompt.source)])

    @cached_property
    def may_ask(self) -> bool:
        """Whether the model can be told why a value does not fit. The conversation must be open."""
        chat = self.request.prompt
        is_open = isinstance(chat, Chat) and chat.add_generation_prompt and not chat.continue_final_message
        return is_open and self.policy.on_conflict == "error" and self.request.truncation is None

    def _spelled(self, tokens: tuple[int, ...]) -> str:
        return self.model.vocabulary.spell(tokens).decode(errors="replace")

    def encode(self, text: str) -> list[int]:
        return self.layout.markers.encode(text, self.model.vocabulary.encode)

    def check_budget(self) -> None:
        used, param = self.prompt.length, "messages" if self.chat.messages else "prompt"
        if not used:
            raise RequestError("The prompt is empty", param)
        if self.room_tokens < 1:
            raise ContextExceeded.of(used, self.max_model_len, param)
        if self.needed_tokens <= self.budget_tokens or self.on_limit == "truncate":
            return
        needs = f"The shortest valid answer needs {self.needed_tokens} tokens"
        if self.needed_tokens > self.room_tokens:
            raise ContextExceeded.of(used, self.max_model_len, param, needs_tokens=self.needed_tokens)
        raise RequestError(
            f'{needs}, but max_tokens is {self.budget_tokens}: raise it, or set on_limit to "truncate"',
            "max_tokens",
        )
