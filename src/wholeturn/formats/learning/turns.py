"""From a template's whole output to the turns that a model would write, and the markup around their text."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce

from wholeturn.formats.learning.markup import Markup
from wholeturn.formats.learning.samples import FOLLOW_UP, NAMES, RESULT, SAMPLES, TEXT, THOUGHT, Rendered

_SENTINEL = re.compile("[Zz]q[a-z]")
_TAG = re.compile(r"[<◁][\w:|./-]+[>▷]")
_REASONING_WORD = re.compile("think|thought|reason", re.IGNORECASE)
_ANSWER_WORD = re.compile("answer|response|final|text|content|message|turn|header", re.IGNORECASE)
_LEAKED_BLANKS = re.compile(r"(\s{8})\s+")  # a template's own indentation


@dataclass(frozen=True, slots=True)
class Tokens:
    """The spellings of a vocabulary's control tokens."""

    control: Collection[str]
    ends: Collection[str]  # those that the model's configuration names


def lead(turn: str) -> str:
    """The markup before the first sentinel."""
    return _SENTINEL.split(turn, maxsplit=1)[0]


class Turns:
    """The samples without the assistant's header, which the prompt writes, and without their end tokens."""

    def __init__(self, rendered: Rendered, tokens: Tokens) -> None:
        whole = {name: _LEAKED_BLANKS.sub(r"\1", turn) for name, turn in rendered.turns.items()}
        # Jinja escapes text that is added to text marked as safe, which no model was trained on.
        self.escapes_quotes = "&#34;" in whole.get("one string", "")
        whole = {name: turn.replace("&#34;", '"') for name, turn in whole.items()}
        everything = "".join((*whole.values(), *rendered.prompts))
        self.markup = markup = Markup(
            [token for token in tokens.control if token in everything] + _prefix(whole)
        )
        prompts = [self._from_first_tag(prompt, rendered.prompts[0]) for prompt in rendered.prompts]
        whole = {name: self._from_first_tag(turn, "".join(prompts[:1])) for name, turn in whole.items()}
        self.ids = rendered.ids
        self.control = tokens.control
        shown = {name: turn for name, turn in whole.items() if _shows(turn, name)}
        leads = [lead(turn) for name, turn in shown.items() if name != "text and a call"]
        self.header = markup.shared_start(*prompts, *leads) if prompts else ""
        # Command R puts instructions before the header of a new turn, and not before that of a past one.
        last = "".join(markup.tags("".join(prompts[:1]))[-1:])
        if last not in self.header and leads and all(last in text for text in leads):
            self.header = leads[0][: leads[0].index(last) + len(last)]
        self.prefills = [markup.after(self.header, prompt) or "" for prompt in prompts]
        turns = {name: turn for name in shown if (turn := markup.after(self.header, shown[name])) is not None}
        followed = [turns.pop(name, "") for name in ("text, followed", "one string, followed")]
        self._texts = {
            name: reduce(self._without_next_header, reversed(prompts), turn) for name, turn in turns.items()
        }
        self.ends = self._find_ends(tokens, followed)
        self.texts = {name: turn for name in self._texts if (turn := self._until_end(name)) is not None}
        self.writes_calls = "one string" in self.texts and not rendered.by_example

    def _from_first_tag(self, text: str, prompt: str) -> str:
        """With thinking off, GLM-4.5 adds a word to the question, before the tag that ends it."""
        tag = "".join(self.markup.tags(prompt)[:1])
        return text[text.find(tag) :] if prompt.lstrip().startswith(tag) and tag in lead(text) else text

    def _without_next_header(self, turn: str, prompt: str) -> str:
        """Some templates write the next header whether or not they are asked to."""
        atoms = self.markup.atoms(prompt)
        header = prompt[atoms[0].end() :] if atoms else ""  # the first atom ends the user's message
        shared = self.markup.shared_end(_tail(turn), header)
        whole = len(self.markup.atoms(shared)) > 1 or self.markup.same(shared, header)
        return turn.removesuffix(shared) if whole and self.markup.tags(shared) else turn

    def _find_ends(self, tokens: Tokens, followed: list[str]) -> list[str]:
        markup = self.markup
        inner = "".join(
            turn[: len(turn) - len(_tail(turn))] for turn in self._texts.values() if _is_one(turn)
        )
        after_text, after_call = (
            markup.tags(_tail(self._texts.get(name, ""))) for name in ("text", "one string")
        )
        ends = [tag for tag in after_text + after_call if tag in tokens.ends]
        if not set(after_text) & set(ends):
            ends += after_text[-1:]
        if not set(after_call) & set(ends):
            ends += [tag for tag in after_call[-1:] if tag in tokens.control and (after_text or "eos" in tag)]
        # GLM writes no end of its own: the model stops by writing the next speaker's token.
        for name, turn in zip(("text", "one string"), followed, strict=True):
            own = self._texts.get(name, "")
            if not set(markup.tags(_tail(own))) & set(ends) and (FOLLOW_UP in turn or RESULT in turn):
                rest = markup.after(_tail(own), _tail(re.split(f"{FOLLOW_UP}|{RESULT}", turn)[0])) or ""
                ends += [tag for tag in markup.tags(rest)[:1] if tag in tokens.control]
        return [end for end in dict.fromkeys(ends) if end not in inner]

    def _until_end(self, name: str) -> str | None:
        """None if the template made two turns of the sample."""
        turn = self._texts[name]
        for end in self.ends:
            turn = turn.partition(end)[0]
        return turn.rstrip() if _shows(turn, name) else None


def _is_one(turn: str) -> bool:
    """Whether a sample holds one kind of thing only, which no template spreads over two turns."""
    return not (TEXT in turn and NAMES[0] in turn) and NAMES[1] not in turn


def _shows(turn: str, name: str) -> bool:
    sample = SAMPLES[name]
    return all(word in turn for word in (sample.text, sample.reasoning, *NAMES[: len(sample.calls)]))


def _tail(turn: str) -> str:
    """What follows the last sentinel."""
    return re.split(r"[Zz]q[a-z]\w*", turn)[-1]


def _prefix(whole: dict[str, str]) -> list[str]:
    """MiniMax M3 puts a word of its own before every tag."""
    found = re.search(r"Zqva(\S+)</zqka>", whole.get("one string", ""))
    return [found[1]] if found else []


@dataclass(frozen=True, slots=True)
class ReasoningTags:
    """The tags around reasoning."""

    open: str
    close: str


def find_reasoning(turns: Turns) -> ReasoningTags | None:
    """The markup around reasoning, if the template writes any into past turns."""
    markup, texts = turns.markup, turns.texts
    pairs = [("reasoning and text", "text, not thinking"), ("reasoning and a call", "no arguments")]
    gaps = [
        (lead(texts[name].partition(THOUGHT)[2]), lead(texts.get(plain, "")))
        for name, plain in pairs
        if name in texts
    ]
    if not gaps:
        return None
    # The close is what reasoning adds before the answer's own markup. If the template writes an empty
    # block in any case, it is what the two kinds of answer share.
    closes = [markup.before(plain, gap) for gap, plain in gaps]
    closes += [markup.shared_start(gaps[0][0], gaps[1][0])] if len(gaps) > 1 else []
    closes += markup.tags(gaps[0][0])[:1]
    close = next((close.strip() for close in closes if close and markup.opening_marker(close)), None)
    written = lead(next(texts[name] for name, _ in pairs if name in texts))
    prefilled = (prefill for prefill in turns.prefills if close and close not in prefill)
    opens = (written, *prefilled, *markup.tags(turns.header)[-1:])
    opener = next((text.strip() for text in opens if text.strip()), None)
    return ReasoningTags(opener, close) if opener and close else None


def hinted_reasoning(template: str, turns: Turns) -> list[ReasoningTags]:
    """Pairs of tags that look like reasoning's: by their name, or because only the prompt opens them."""
    prefilled = [tag for prefill in turns.prefills[:1] for tag in turns.markup.tags(prefill)[-1:]]
    named = [tag for tag in (*_TAG.findall(template), *turns.control) if _REASONING_WORD.search(tag)]
    found = []
    for tag in dict.fromkeys(prefilled + named):
        if not _ANSWER_WORD.search(tag):
            found += [
                ReasoningTags(tag, close)
                for close in _closers(tag)
                if close in template or close in turns.control
            ]
        if (opener := tag.replace("/", "", 1)) != tag and tag in template:
            found.append(ReasoningTags(opener, tag))
    return found


def _closers(tag: str) -> list[str]:
    ends = (("begin", "end"), ("start", "end"), ("open", "close"))
    closers = [re.sub(r"^(\W+)(?=\w)", r"\1/", tag), f"{tag[0]}/{tag[1:]}"]
    closers += [tag.replace(case(a), case(b)) for a, b in ends for case in (str.lower, str.upper)]
    return [closer for closer in dict.fromkeys(closers) if closer != tag]


def without_reasoning(turn: str, reasoning: ReasoningTags | None) -> str:
    if reasoning is None:
        return turn
    before, close, rest = turn.partition(reasoning.close)
    if close and not _SENTINEL.search(before.replace(THOUGHT, "")):
        return rest
    return turn.lstrip().removeprefix(reasoning.open) if turn.lstrip().startswith(reasoning.open) else turn
