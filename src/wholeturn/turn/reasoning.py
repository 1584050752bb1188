"""Ends the model's reasoning in time for it to answer."""

from wholeturn.turn.actions import Cut, Remedies, Steer
from wholeturn.turn.transcript import Transcript


def check_reasoning(transcript: Transcript) -> Remedies | None:
    """For a turn that is now reasoning."""
    plan, last = transcript.plan, transcript.steers[-1] if transcript.steers else None
    if last and last.reason == "reasoning" and last.keep + len(last.write) == len(transcript):
        # Our marker came after a quote, so it read as a mention.
        return end_reasoning(transcript, last.detail)
    allowance, reserve = plan.chat.thinking_budget_tokens, plan.reserve_tokens
    is_spent = allowance is not None and transcript.marks[-1].reasoning_tokens >= allowance
    answer_is_due = reserve is not None and plan.budget_tokens - len(transcript) <= reserve
    return end_reasoning(transcript, "its budget is spent") if is_spent or answer_is_due else None


def can_still_answer(transcript: Transcript) -> bool:
    plan = transcript.plan
    return len(transcript) + len(plan.reasoning_close) + plan.shortest_tokens <= plan.budget_tokens


def end_reasoning(transcript: Transcript, why: str) -> Remedies | None:
    """None inside a character: the grammar takes no marker before its last byte."""
    plan = transcript.plan
    cut = Cut(plan.limit, in_reasoning=True)
    if not can_still_answer(transcript):
        return [cut]
    if plan.rules.grammar and not transcript.marks[-1].whole_character:
        return None
    return [Steer("reasoning", why, len(transcript), plan.reasoning_close), cut]
