"""The one way to change a turn's course: keep a prefix, write some tokens, ban some, and give the reason."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from wholeturn.constraints.checker import Suffix
from wholeturn.core.insight import SteerReason
from wholeturn.planning.plan import Plan
from wholeturn.turn.transcript import Transcript


@dataclass(frozen=True, slots=True)
class Steer:
    reason: SteerReason
    detail: str
    keep: int  # tokens
    write: tuple[int, ...] = ()
    ban: frozenset[int] = frozenset()  # as the model's next token
    closes: Suffix | None = None  # what it ends early or fills in, which the closure owns up to
    restates: bool = False  # `write` says again what the model wrote, in fewer tokens


def said_before(
    written: Sequence[int], dropped: Sequence[int], spellings: Sequence[bytes]
) -> Iterator[int | None]:
    """For each token of a restatement, its index among those that it replaces, or None if it is new."""

    def placed(tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        # By how much follows, whitespace aside: dropping whitespace or a string's end does not change that.
        sizes = [len(b"".join(spellings[token].split())) for token in tokens]
        total = sum(sizes)
        return zip(tokens, (total - reached for reached in accumulate(sizes)), strict=True)

    indexes, last = {place: index for index, place in enumerate(placed(dropped))}, -1
    for place in placed(written):
        index = indexes.get(place, -1)
        yield index if index > last else None
        last = max(index, last)


class Helm:
    """Carries out steers on the transcript, and remembers them."""

    def __init__(self, plan: Plan, transcript: Transcript) -> None:
        self.steers: list[Steer] = []
        self.floor = 0  # tokens that may not be taken back, since the closure will speak of them
        self._plan = plan
        self._transcript = transcript
        self._bans: dict[int, frozenset[int]] = {}

    def bans_at(self, position: int) -> frozenset[int]:
        return self._bans.get(position, frozenset())

    def steer(self, steer: Steer) -> bool:
        """Nothing changes if the grammar refuses what is to be written."""
        transcript = self._transcript
        dropped = list(zip(transcript.tokens[steer.keep :], transcript.scores[steer.keep :], strict=True))
        if dropped:
            transcript.truncate(steer.keep)
        if not transcript.write(steer.write):
            for token, score in dropped:
                transcript.push(token, score)
            return False
        if steer.restates:  # what the model said keeps its scores, for logprobs and confidence
            spellings = self._plan.model.vocabulary.token_bytes
            sources = said_before(steer.write, [token for token, _ in dropped], spellings)
            transcript.scores[steer.keep :] = [None if at is None else dropped[at][1] for at in sources]
        if dropped:
            self._bans = {at: bans for at, bans in self._bans.items() if at <= steer.keep}
            self.floor = min(self.floor, steer.keep)
        if steer.ban:
            self._bans[len(transcript)] = self.bans_at(len(transcript)) | steer.ban
        if steer.closes and not steer.restates:
            self.floor = len(transcript)
        self.steers.append(steer)
        return True

    def rewrite(self, offset: int, onward: str, floor: int) -> tuple[int, tuple[int, ...]] | None:
        """The tokens to keep and to write so that the value goes on with the JSON `onward` from `offset`."""
        transcript = self._transcript
        start = transcript.value_start()
        floor = max(floor, start)
        keep = (
            floor + bisect_right(range(floor, len(transcript) + 1), offset, key=transcript.value_length) - 1
        )
        while keep > floor and not transcript.marks[keep].whole_character:
            keep -= 1
        if keep < floor:
            return None
        kept = transcript.value(keep)
        text = self.spell(kept, transcript.value()[len(kept) : offset] + onward)
        if keep == start < len(transcript) and self.is_verbatim:  # its first token may begin with markup
            first = self._plan.model.vocabulary.spell(transcript.tokens[keep : keep + 1]).decode(
                errors="ignore"
            )
            text = first.removesuffix(transcript.value(keep + 1)) + text
        tokens = tuple(self._plan.encode(text))
        return (keep, tokens) if keep + len(tokens) <= self._plan.budget_tokens else None

    @property
    def is_verbatim(self) -> bool:
        """Whether the model spells the value in hand as it is delivered."""
        return not self._transcript.parser.calls or self._plan.layout.format.arguments.encoding == "json"

    def spell(self, prefix: str, more: str) -> str:
        """What the model would write to add the JSON `more` to the value."""
        if self.is_verbatim:
            return more
        write = self._plan.layout.encoding.write
        written, longer = write(prefix), write(prefix + more)
        while not longer.startswith(written):  # a word or a key can be spelled anew once it is whole
            written = written[:-1]
        return longer[len(written) :]
