"""Another try at a value that the grammar allowed and the validator refused."""

from bisect import bisect_left, bisect_right
from collections import defaultdict

from wholeturn.grammar.guide import Guide, allowed_tokens
from wholeturn.model.vocabulary import Vocabulary
from wholeturn.turn.transcript import Transcript

_FEW_CHOICES = 256


class Rewinder:
    def __init__(self, transcript: Transcript, vocabulary: Vocabulary, end_ids: tuple[int, ...]) -> None:
        self._transcript = transcript
        self._vocabulary = vocabulary
        self._end_ids = end_ids
        self._bans: defaultdict[int, set[int]] = defaultdict(set)

    def bans_here(self) -> tuple[int, ...]:
        return tuple(sorted(self._bans.get(len(self._transcript), ())))

    def ban_here(self, token: int) -> None:
        self._bans[len(self._transcript)].add(token)

    def rewind(self, offset: int, floor: int) -> bool:
        """Go back to the first free choice that spells the value from `offset` on, and ban it.

        Bans add up at a position, and one with no choice left backs up further, down to `floor`
        tokens. If none is left there either, nothing changes and the answer is False.
        """
        transcript = self._transcript
        written = list(transcript.tokens)
        floor = max(floor, transcript.value_start())
        counts = range(floor, len(written) + 1)
        culprit = floor + max(bisect_right(counts, offset, key=transcript.value_length) - 1, 0)
        # Some encodings reveal a key or value only at its end: start where the JSON last grew.
        first = floor + bisect_left(counts, transcript.value_length(culprit), key=transcript.value_length)

        # The turn's end counts as a choice too: the value may be refused for stopping short.
        while first < len(written) and not self._at(first, written).is_choice(written[first]):
            first += 1
        for position in reversed(range(floor, first + 1)):
            if self._ban(self._at(position, written), written[position:]):
                self._bans = defaultdict(set, {at: bans for at, bans in self._bans.items() if at <= position})
                transcript.truncate(position)
                return True
        self._at(len(written), written)
        return False

    def _at(self, position: int, written: list[int]) -> Guide:
        guide = self._transcript.guide
        guide.rollback(len(guide.tokens) - position)
        for token in written[len(guide.tokens) : position]:
            guide.advance(token)
        return guide

    def _ban(self, guide: Guide, rejected: list[int]) -> bool:
        """Ban how `rejected` begins, if that leaves the model a choice."""
        if rejected and not guide.is_choice(rejected[0]):
            return False
        bans = self._bans[len(guide.tokens)]
        tried_before = bool(bans)
        bans.update(rejected[:1] or self._end_ids)
        left = allowed_tokens(guide.legal())
        if len(left) > _FEW_CHOICES + len(bans):
            return True
        choices = set(left.tolist()) - bans
        if tried_before:
            # A model that insists would spell the same word in ever smaller pieces.
            spelled = self._vocabulary.spell(rejected)
            same_word = {
                token for token in choices if spelled.startswith(self._vocabulary.token_bytes[token])
            }
            if same_word < choices:
                bans.update(same_word)
        return bool(choices)
