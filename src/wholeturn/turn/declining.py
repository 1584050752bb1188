"""How a turn declines a fact that its schema cannot hold."""

from wholeturn.core.errors import ValueConflict
from wholeturn.formats.pieces import Marker
from wholeturn.parsing.parser import Phase
from wholeturn.schema.track.misfits import Misfit
from wholeturn.turn.actions import Abort, Checkpoint, Cut, Remedies, Steer
from wholeturn.turn.outbox import Outbox
from wholeturn.turn.prompts import complaint
from wholeturn.turn.transcript import Transcript
from wholeturn.values.rules import rule_of


def decline(transcript: Transcript, outbox: Outbox, misfit: Misfit, pointer: str) -> Remedies:
    """Content and a demanded call end in an error. Any other call is withheld, and the model explains.

    There is no explanation after calls that were delivered, whose results the model will see, nor after a
    call that a stream has begun, which ends as one that was cut.
    """
    plan = transcript.plan
    if not (transcript.parser.calls and plan.compiled.answer.free_text):
        return [Abort(ValueConflict(pointer, misfit.meant, rule_of(misfit)))]
    if outbox.valid_calls or outbox.has_released_call or not plan.may_ask:
        return [Cut("conflict")]
    steer = _go_on_in_text(transcript, outbox, misfit, pointer)
    has_room = steer.keep + len(steer.write) < plan.budget_tokens
    return [steer, Cut("conflict")] if has_room else [Cut("conflict")]


def _go_on_in_text(transcript: Transcript, outbox: Outbox, misfit: Misfit, pointer: str) -> Steer:
    """Back to the last token that added reasoning or text. The model may neither end there nor call again.

    Text that the parser held until the call began has not been sent, and is taken back with the call.
    """
    plan, layout, marks = transcript.plan, transcript.plan.layout, transcript.marks
    name = transcript.parser.calls[-1].name
    free = (
        mark for mark in reversed(marks) if mark.phase in (Phase.TEXT, Phase.REASONING) and not mark.calls
    )
    last = next(free, marks[0])
    keep = transcript.tokens_through_text(last)
    write = plan.reasoning_close if marks[keep].phase is Phase.REASONING else ()
    write += tuple(plan.encode("\n\n" if last.text else layout.text_open.spell()))
    triggers = (atoms[0] for atoms in layout.call_trigger.alternatives if atoms)
    head = plan.encode(layout.first_head.spell(name=name).lstrip())
    return Steer(
        "conflict",
        f"{pointer} {rule_of(misfit)}",
        keep,
        write,
        ban=plan.blank_tokens | {*plan.model.end_ids, *head[:1]},
        excludes=tuple(
            atom.token for atom in triggers if isinstance(atom, Marker) and atom.token is not None
        ),
        commits=Checkpoint(keep),
        tells=complaint(transcript, misfit, is_last=True),
        withholds=outbox.withheld(name, "conflict", transcript.value()),
    )
