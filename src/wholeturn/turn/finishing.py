"""How a turn ends: what is still delivered, under which finish reason, and with what `closure`."""

from dataclasses import replace

from wholeturn.core.errors import NoValidOutput
from wholeturn.core.events import Cause, Closure, Failed, Finished, FinishReason, WithheldCall, WithheldReason
from wholeturn.turn.actions import Close, Cut
from wholeturn.turn.closing import Closer
from wholeturn.turn.outbox import Outbox
from wholeturn.turn.transcript import Transcript

_WITHHELD_FOR: dict[Cause, WithheldReason] = {"invalid_output": "invalid", "conflict": "conflict"}


class Finisher:
    """Sends what is left of a turn, and makes its terminal event."""

    def __init__(self, transcript: Transcript, outbox: Outbox, closer: Closer) -> None:
        self.close: Close | None = None  # the ending that we wrote
        self._plan = transcript.plan
        self._answer = transcript.plan.compiled.answer
        self._transcript = transcript
        self._outbox = outbox
        self._closer = closer
        self._cut_in_reasoning = False

    @property
    def may_close(self) -> bool:
        """Whether the value in hand is closed if it is cut."""
        return self._may_close_call if self._transcript.parser.calls else self._plan.on_limit != "truncate"

    @property
    def _may_close_call(self) -> bool:
        """A call that was cut and closed is valid JSON that an agent would run, so only `accept` gets one."""
        return self._plan.on_limit == "accept" and self._owes_call

    def whole(self, stopped_by: str | int | None = None) -> Finished:
        """The model ended the turn, or a stop string did."""
        self._outbox.send_repeats()
        self._flush()
        if closed := self._transcript.closing_steers:
            cause = "loop" if closed[-1].reason == "loop" else self._plan.limit
            return self._finished(self._unfinished_reason(), Closure(cause))
        closure = Closure("reasoning") if self._reasoning_ended else None
        if declined := self._transcript.declined_calls:
            closure = Closure("conflict", withheld=tuple(declined))
        stop_string = self._outbox.stops.found if self._outbox.stops else None
        return replace(self._finished(self._whole_reason(), closure), stopped_by=stop_string or stopped_by)

    def cut_short(self, cut: Cut) -> Finished | Failed:
        """The model will not finish."""
        plan, outbox, cause = self._plan, self._outbox, cut.cause
        self._cut_in_reasoning = cut.in_reasoning
        self._transcript.finish(ended=False)
        # One repeat may well be meant. A turn that was cut while it kept repeating was a loop.
        withheld = self._transcript.declined_calls
        withheld += outbox.withhold_repeats() if len(outbox.repeats) > 1 else []
        outbox.send_repeats()
        owes_content = self._answer.content is not None and not outbox.valid_calls
        ending = self.close = cut.close or self._find_ending(owes_content)
        if unfinished := self._unfinished_call(cause, ending):
            withheld.append(unfinished)
        if ending:
            self._deliver(ending)
            return self._finished(self._unfinished_reason(), Closure(cause, withheld=tuple(withheld)), ending)
        if owes_content and plan.on_limit != "truncate" and not plan.compiled.may_be_cut:
            error = NoValidOutput(f"The output stopped short ({cause}), and no valid ending was found")
            return Failed(error, len(self._transcript))

        self._flush()
        if outbox.stops and outbox.stops.found:  # in the text that was held back until now
            return self.whole()
        closure = Closure(cause, withheld=tuple(withheld), valid=not owes_content)
        if cause == "conflict" and not outbox.has_released_call:  # the turn is whole without that call
            return self._finished(self._whole_reason(), closure)
        if (withheld or outbox.sent_calls) and not (owes_content or self._owes_call):
            return self._finished(self._unfinished_reason(), closure)
        # Text that meets its token limit is what any server gives, so there is nothing to report.
        as_asked = cause == plan.limit and (not owes_content or plan.on_limit == "truncate")
        return self._finished(
            "length", None if as_asked and not (withheld or self._reasoning_ended) else closure
        )

    @property
    def _reasoning_ended(self) -> bool:
        return self._cut_in_reasoning or self._transcript.steer_counts["reasoning"] > 0

    @property
    def _owes_call(self) -> bool:
        return self._answer.must_call and not self._outbox.valid_calls

    @property
    def _open_call(self) -> str | None:
        calls = self._transcript.parser.calls
        return calls[-1].name if len(calls) > self._outbox.valid_calls else None

    def _find_ending(self, owes_content: bool) -> Close | None:
        if self._may_close_call:
            return self._closer.close_value() if self._open_call else self._closer.start_afresh()
        if owes_content and self._plan.on_limit != "truncate":
            return self._closer.start_afresh() if self._open_call else self._closer.close_value()
        return None

    def _unfinished_call(self, cause: Cause, ending: Close | None) -> WithheldCall | None:
        if ending and ending.tool and self._open_call in (None, ending.tool):
            return None
        if self._open_call or self._transcript.parser.in_call or self._owes_call:
            reason = _WITHHELD_FOR.get(cause, "unfinished")
            return self._outbox.withheld(
                self._open_call, reason, self._transcript.value() if self._open_call else ""
            )
        return None

    def _deliver(self, ending: Close) -> None:
        self._outbox.send_through(ending.kept_tokens)
        if ending.tool is None:
            self._outbox.send_text(ending.suffix.text)
        else:
            written = "" if ending.from_nothing else self._transcript.value(ending.kept_tokens)
            self._outbox.offer_call(ending.tool, written + ending.suffix.text)

    def _flush(self) -> None:
        self._outbox.send_through(len(self._transcript))
        self._outbox.flush_text()

    def _whole_reason(self) -> FinishReason:
        return "tool_calls" if self._outbox.sent_calls else "stop"

    def _unfinished_reason(self) -> FinishReason:
        return self._whole_reason() if self._plan.on_limit == "accept" else "length"

    def _finished(
        self, reason: FinishReason, closure: Closure | None, ending: Close | None = None
    ) -> Finished:
        suffixes = [steer.closes for steer in self._transcript.steers if steer.closes]
        suffixes += [ending.suffix] if ending else []
        if closure:
            closure = replace(
                closure,
                cut=tuple(dict.fromkeys(pointer for suffix in suffixes for pointer in suffix.cut)),
                filled=tuple(dict.fromkeys(pointer for suffix in suffixes for pointer in suffix.filled)),
                reasoning_ended=self._reasoning_ended,
            )
        kept = ending.kept_tokens if ending else len(self._transcript)
        total = ending.total_tokens if ending else kept
        return Finished(reason, total, self._transcript.marks[kept].reasoning_tokens, closure)
