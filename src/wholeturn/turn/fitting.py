"""What gives way when the budget runs out inside JSON, so that the model still writes every value.

First whitespace, which changes no value. Then the end of the longest string. Then the value in hand,
which is closed early enough to leave room for those that are owed. Filler comes after all these.
"""

from bisect import bisect_left
from dataclasses import replace

from wholeturn.constraints import JsonChecker, Suffix
from wholeturn.core.json_text import without_indentation
from wholeturn.schema.complete.partial import Scalar, members_of
from wholeturn.schema.track.tracker import SafePoint, Tracker
from wholeturn.turn.actions import Checkpoint, Close, Cut, Remedies, Steer
from wholeturn.turn.closing import MAX_SEARCHES, Closer
from wholeturn.turn.rewriting import Rewrite, ending_tokens, rewrite
from wholeturn.turn.transcript import Transcript
from wholeturn.turn.value import allowance_tokens

_MAX_STEERS = 64  # of each kind
_MORE_TOKENS = 8  # for a string in hand, when a longer one gives way


class BudgetFitter:
    """Makes a JSON value that has met its budget fit, and gives up as little as it can."""

    def __init__(self, transcript: Transcript, closer: Closer) -> None:
        self._plan = transcript.plan
        self._transcript = transcript
        self._closer = closer

    def remedies(self, released: Checkpoint, may_close: bool) -> Remedies:
        """`released` is how far a stream has been sent, or would have been."""
        counts, checker, close = self._transcript.steer_counts, self._transcript.json_checker, None
        if checker and counts["whitespace"] < _MAX_STEERS and (steer := self._tighten(checker, released)):
            yield steer
        if checker and may_close and counts["budget"] < _MAX_STEERS:
            found = self._make_room(checker)
            if isinstance(found, Steer):
                yield found
            else:
                close = found
        yield Cut(self._plan.limit, close)

    def _tighten(self, checker: JsonChecker, released: Checkpoint) -> Steer | None:
        transcript = self._transcript
        if checker.style.separator_blank is not None or not transcript.is_verbatim:
            return None
        again = transcript.steer_counts["whitespace"] > 0  # then the seam that it left may have cost a token
        released = max(released, Checkpoint(transcript.value_start()))
        value, seam = transcript.value(), transcript.value_length(released.tokens)
        rest = without_indentation(value, seam)
        # Content that a stream has sent is tightened too, or a stream would hold fewer values than a whole
        # response. A token still ends where the sent text does, so that no later steer cuts into that text.
        sent = value[:seam] if transcript.parser.calls else without_indentation(value[:seam])
        if not again and sent + rest == value.removesuffix(" "):
            return None
        if sent.rstrip() == value[:seam].rstrip():
            edit = rewrite(transcript, seam, rest, released.tokens)
        elif edit := rewrite(transcript, 0, sent, floor=0):
            released = released._replace(tokens=edit.total_tokens)
            rest = without_indentation(value, 0)[len(sent) :]
            edit = Rewrite(edit.keep, (*edit.write, *self._plan.encode(rest)))
        # A last space would come straight back. So would a run of them, unless they are banned.
        last_blanks = 0 if rest[-1:].isspace() else len(value) - len(value.rstrip())
        if edit is None or len(transcript) - edit.total_tokens <= (1 if last_blanks == 1 else 0):
            return None
        return Steer(
            "whitespace",
            "the answer did not fit with its indentation",
            *edit,
            ban=self._plan.blank_tokens if again and last_blanks > 1 else frozenset(),
            restates=True,
            # After a call a line break may lead to the next, so there it is excluded only the second time.
            excludes=self._plan.indenting_tokens if again or not transcript.parser.calls else (),
            commits=released,
        )

    def _make_room(self, checker: JsonChecker) -> Steer | Close | None:
        """A steer after which the model goes on, an ending that needs no filler, or neither."""
        if steer := self._shorten(checker):
            return steer
        floor = self._transcript.floor
        close = self._closer.walk_back(lambda count: self._tidy_close(checker, count, floor))
        if close and not close.suffix.filled:
            return close
        if close and (steer := self._hand_back(close, floor)):
            return steer
        # There is no room for all that the model may want: give it as much as there is.
        for count in range(floor, min(floor + MAX_SEARCHES, len(self._transcript))):
            close, _ = self._tidy_close(checker, count, floor)
            fits = close and close.suffix.filled and close.total_tokens <= self._plan.budget_tokens
            if close and fits and (steer := self._hand_back(close, floor)):
                return steer
        return None

    def _allowance(self, point: SafePoint, spare_tokens: int) -> int:
        """Tokens to leave for the values that are owed. The cut value and each long one get equal shares."""
        cost = point.cost
        shared = max(spare_tokens - cost.short_tokens, 0) * cost.open_ended // (cost.open_ended + 1)
        return min(allowance_tokens(cost, self._plan.budget_tokens), cost.short_tokens + shared)

    def _tidy_close(self, checker: JsonChecker, count: int, floor: int) -> tuple[Close | None, int]:
        """Only between members or inside free text: half a number or a date would be a wrong one."""
        transcript = self._transcript
        prefix = transcript.value(count)
        point = checker.tracked(prefix).safe_point()
        onward = ""
        if not _is_tidy(point, prefix):  # a member may still end inside the next token
            longer = transcript.value(min(count + 1, len(transcript)))
            ahead = checker.tracked(longer).safe_point() if count < len(transcript) else None
            if ahead is None or ahead.in_text or ahead.offset < len(prefix):
                return None, 0
            onward = longer[len(prefix) : ahead.offset].rstrip(", \t\r\n")
            point = ahead if onward or prefix[-1:].isdigit() else None
        if point is None or (close := self._closer.close_at(count, onward)) is None:
            return None, 0
        if not point.in_text:  # what is cut is the container, and not the member that the model finished
            between = checker.suffix(prefix + onward + " ", shortest=True)
            close = replace(close, suffix=replace(close.suffix, cut=between.cut)) if between else close
        spare = self._plan.budget_tokens - floor - (close.total_tokens - count)
        return close, self._allowance(point, spare) if close.suffix.filled else 0

    def _hand_back(self, close: Close, floor: int) -> Steer | None:
        """Write the ending only as far as its first filler, and let the model write that."""
        prefix, suffix = self._transcript.value(close.kept_tokens), close.suffix
        whole = prefix + suffix.text
        first = next(member for place, member in members_of(whole) if place == suffix.filled[0])
        lead = whole[len(prefix) : first.start].rstrip()
        if self._transcript.value().replace(" ", "").startswith((prefix + lead).replace(" ", "")):
            return None  # the model went this way already
        if (edit := rewrite(self._transcript, len(prefix), lead, floor)) is None:
            return None
        return Steer(
            "budget",
            f"closed early, to leave room for {suffix.filled[0]}",
            *edit,
            closes=Suffix(lead, suffix.cut),
        )

    def _shorten(self, checker: JsonChecker) -> Steer | None:
        """Take the end off the longest finished string, and keep what the model wrote after it."""
        transcript, value = self._transcript, self._transcript.value()
        tracker = checker.tracked(value)
        point, strings = tracker.safe_point(), tracker.free_strings()
        if point is None or not strings or any(frame.kind == "array" for frame in tracker.frames):
            return None
        start, end = max(strings, key=lambda span: span[1] - span[0])
        if not (point.cost.values or point.in_text) or end - start < 2 * _chars_in_hand(tracker):
            return None
        if (suffix := checker.suffix(value[: point.offset], shortest=True)) is None:
            return None
        floor = max(transcript.committed.tokens, transcript.value_start())
        counts = range(floor, len(transcript) + 1)
        first, last = (
            floor + bisect_left(counts, at, key=transcript.value_length) for at in (start + 2, end)
        )
        reached = floor + bisect_left(counts, point.offset, key=transcript.value_length)
        wanted = self._allowance(point, last - first) + (_MORE_TOKENS if point.in_text else 0)
        needed = reached + ending_tokens(transcript, value[: point.offset], suffix.text) + wanted
        lack = max(needed - self._plan.budget_tokens, 1)
        for count in reversed(range(first, max(last - lack, first + 1))[-4:]):
            offset = transcript.value_length(count)
            shorter = value[:offset] + value[end - 1 :]
            if offset >= end - 1 or not _is_tidy(
                checker.tracked(value[:offset]).safe_point(), value[:offset]
            ):
                continue
            edit = rewrite(self._transcript, offset, value[end - 1 :], floor)
            if edit and edit.total_tokens < len(transcript) and checker.violation(shorter) is None:
                place = next(place for place, member in members_of(value) if member.start == start)
                closes = Suffix('"', (place,))
                return Steer("budget", f"{place} was shortened", *edit, closes=closes, restates=True)
        return None


def _is_tidy(point: SafePoint | None, prefix: str) -> bool:
    if point is None or point.offset < len(prefix.rstrip()):
        return False
    return not prefix.endswith('"') or not point.in_text or prefix.endswith('\\"')


def _chars_in_hand(tracker: Tracker) -> int:
    child = tracker.frames[-1].child
    return len(child.text) if isinstance(child, Scalar) else 0
