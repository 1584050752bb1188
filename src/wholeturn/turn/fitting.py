"""What gives way when the budget runs out inside JSON, so that the model still writes every value.

First whitespace, which changes no value. Then the end of the longest string. Then the value in hand,
which is closed early enough to leave room for those that are owed. Filler comes after all these.
"""

import re
from bisect import bisect_left
from dataclasses import replace

from wholeturn.constraints import JsonChecker, Suffix
from wholeturn.planning.plan import Plan
from wholeturn.schema.complete.partial import Scalar, members_of
from wholeturn.schema.track.tracker import SafePoint, Tracker
from wholeturn.turn.closing import MAX_SEARCHES, Close, Closer
from wholeturn.turn.steering import Helm, Steer
from wholeturn.turn.transcript import Transcript
from wholeturn.turn.value import Value, allowance_tokens

_STRING_OR_GAP = re.compile(r'("(?:[^"\\]++|\\.?)*+"?)|([,:]?)[ \t\r\n]+', re.DOTALL)
_MORE_TOKENS = 8  # for a string in hand, when a longer one gives way


def without_indentation(json_prefix: str, start: int) -> str:
    """The text from `start` on, with no whitespace but a space where some followed a comma or a colon."""

    def tighten(found: re.Match[str]) -> str:
        if found[1] or found.end() <= start:
            return found[0]
        kept = found[0][: max(start - found.start(), len(found[2]))]
        return kept + " " if kept in (",", ":") and found.end() < len(json_prefix) else kept

    return _STRING_OR_GAP.sub(tighten, json_prefix)[start:]


class BudgetFitter:
    def __init__(self, plan: Plan, transcript: Transcript, helm: Helm, value: Value, closer: Closer) -> None:
        self._plan = plan
        self._transcript = transcript
        self._helm = helm
        self._value = value
        self._closer = closer

    def drop_whitespace(self, sent_tokens: int, again: bool) -> Steer | None:
        """`again`: it has been done before, and the seam that it left may have cost a token."""
        transcript, checker = self._transcript, self._value.checker
        if not (
            isinstance(checker, JsonChecker)
            and checker.style.separator_blank is None
            and self._helm.is_verbatim
        ):
            return None
        floor = max(sent_tokens, transcript.value_start())
        value, start = transcript.value(), transcript.value_length(floor)
        tight = without_indentation(value, start)
        blanks_at_end = len(value) - len(value.rstrip()) if not tight[-1:].isspace() else 0
        if not again and tight == value[start:].removesuffix(" "):
            return None
        edit = self._helm.rewrite(start, tight, floor)
        # A last space would come straight back. So would a run of them, unless they are banned.
        if edit is None or edit[0] + len(edit[1]) + (blanks_at_end == 1) >= len(transcript):
            return None
        stuck = again and blanks_at_end > 1
        ban = self._blank_tokens() if stuck else frozenset[int]()
        return Steer("whitespace", "the answer did not fit with its indentation", *edit, ban, restates=True)

    def _blank_tokens(self) -> frozenset[int]:
        spellings = self._plan.model.vocabulary.token_bytes
        return frozenset(token for token, spelling in enumerate(spellings) if spelling.isspace())

    def make_room(self, floor: int) -> Steer | Close | None:
        """A steer after which the model goes on, an ending that needs no filler, or neither."""
        if not isinstance(checker := self._value.checker, JsonChecker):
            return None
        floor = max(floor, self._transcript.value_start())
        if steer := self._shorten(checker, floor):
            return steer
        floor = max(floor, self._helm.floor)
        close = self._closer.walk_back(floor, lambda count: self._tidy_close(checker, count, floor))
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

    def _allowance(self, safe_point: SafePoint, spare_tokens: int) -> int:
        """The value that is cut keeps as much of what is spare as each long one that is owed."""
        cost = safe_point.cost
        shared = max(spare_tokens - cost.short_tokens, 0) * cost.open_ended // (cost.open_ended + 1)
        return min(allowance_tokens(cost, self._plan.budget_tokens), cost.short_tokens + shared)

    def _tidy_close(self, checker: JsonChecker, count: int, floor: int) -> tuple[Close | None, int]:
        """Only between members or inside free text: half a number or a date would be a wrong one."""
        transcript = self._transcript
        prefix = transcript.value(count)
        safe_point = checker.tracked(prefix).safe_point()
        onward = ""
        if not _is_tidy(safe_point, prefix) and count < len(
            transcript
        ):  # a member may end inside the next token
            longer = transcript.value(count + 1)
            if (ahead := checker.tracked(longer).safe_point()) and not ahead.in_text:
                onward = longer[len(prefix) : ahead.offset].rstrip(", \t\r\n")
                safe_point = (
                    ahead if ahead.offset >= len(prefix) and (onward or prefix[-1:].isdigit()) else None
                )
            else:
                safe_point = None
        elif not _is_tidy(safe_point, prefix):
            safe_point = None
        if safe_point is None or (close := self._closer.close_at(count, onward)) is None:
            return None, 0
        if not safe_point.in_text:  # what is cut is the container, and not the member that the model finished
            between = checker.suffix(prefix + onward + " ", shortest=True)
            close = replace(close, suffix=replace(close.suffix, cut=between.cut)) if between else close
        spare = self._plan.budget_tokens - floor - (close.total_tokens - count)
        return close, self._allowance(safe_point, spare) if close.suffix.filled else 0

    def _hand_back(self, close: Close, floor: int) -> Steer | None:
        """Write the ending only as far as its first filler, and let the model write that."""
        prefix, suffix = self._transcript.value(close.kept_tokens), close.suffix
        whole = prefix + suffix.text
        first = next(member for place, member in members_of(whole) if place == suffix.filled[0])
        lead = whole[len(prefix) : first.start].rstrip()
        if self._transcript.value().replace(" ", "").startswith((prefix + lead).replace(" ", "")):
            return None  # the model went this way already
        if (edit := self._helm.rewrite(len(prefix), lead, floor)) is None:
            return None
        return Steer(
            "budget",
            f"closed early, to leave room for {suffix.filled[0]}",
            *edit,
            closes=Suffix(lead, suffix.cut),
        )

    def _shorten(self, checker: JsonChecker, floor: int) -> Steer | None:
        """Take the end off the longest finished string, and keep what the model wrote after it."""
        transcript, value = self._transcript, self._transcript.value()
        tracker = checker.tracked(value)
        safe_point, strings = tracker.safe_point(), tracker.free_strings()
        if safe_point is None or not strings or any(frame.kind == "array" for frame in tracker.frames):
            return None
        start, end = max(strings, key=lambda span: span[1] - span[0])
        if not (safe_point.cost.values or safe_point.in_text) or end - start < 2 * _chars_in_hand(tracker):
            return None
        if (suffix := checker.suffix(value[: safe_point.offset], shortest=True)) is None:
            return None
        counts = range(floor, len(transcript) + 1)
        first, last = (
            floor + bisect_left(counts, at, key=transcript.value_length) for at in (start + 2, end)
        )
        reached = floor + bisect_left(counts, safe_point.offset, key=transcript.value_length)
        wanted = self._allowance(safe_point, last - first) + _MORE_TOKENS * safe_point.in_text
        needed = reached + self._value.ending_tokens(value[: safe_point.offset], suffix.text) + wanted
        lack = max(needed - self._plan.budget_tokens, 1)
        for count in reversed(range(first, max(last - lack, first + 1))[-4:]):
            offset = transcript.value_length(count)
            shorter = value[:offset] + value[end - 1 :]
            if offset >= end - 1 or not _is_tidy(
                checker.tracked(value[:offset]).safe_point(), value[:offset]
            ):
                continue
            edit = self._helm.rewrite(offset, value[end - 1 :], floor)
            if edit and edit[0] + len(edit[1]) < len(transcript) and checker.violation(shorter) is None:
                place = next(place for place, member in members_of(value) if member.start == start)
                closes = Suffix('"', (place,))
                return Steer("budget", f"{place} was shortened", *edit, closes=closes, restates=True)
        return None


def _is_tidy(safe_point: SafePoint | None, prefix: str) -> bool:
    if safe_point is None or safe_point.offset < len(prefix.rstrip()):
        return False
    return not prefix.endswith('"') or not safe_point.in_text or prefix.endswith('\\"')


def _chars_in_hand(tracker: Tracker) -> int:
    child = tracker.frames[-1].child
    return len(child.text) if isinstance(child, Scalar) else 0
