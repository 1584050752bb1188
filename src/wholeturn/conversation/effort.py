"""Maps a reasoning effort to the nearest that a template takes. Clients send the same at every turn."""

from collections.abc import Sequence

OFF = ("none", "no_think")
EFFORTS = (*OFF, "minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(asked: str, taken: Sequence[str]) -> str:
    """Of two that are as near, the greater. A word that is not on the scale counts as "medium"."""
    word = asked.lower() if asked.lower() in EFFORTS else "medium"
    if word in OFF:
        return taken[0]
    place = EFFORTS.index(word)
    thinking = [effort for effort in reversed(taken) if effort not in OFF]
    return min(thinking, key=lambda effort: abs(EFFORTS.index(effort) - place), default=asked)
