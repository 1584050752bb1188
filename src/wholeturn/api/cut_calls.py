"""Makes sure that no client can run a call that was cut, and that agents try it again.

Clients mend partial JSON: LangChain closes its strings and brackets, and would run half of a command.
So the arguments of a call that was begun and never made get an ending that no JSON can have. Free text has
no such ending, so a custom tool's call is *held* until it is whole.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator

from wholeturn.core.events import ArgumentsDelta, CallBegun, CallMade, Event, Finished, Logprobs

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
# Agents show a model the arguments that they could not parse.
_NOTE = " This call was cut short or invalid, and was not run. Try again, in smaller calls if it was long."


class CutCalls:
    """Passes on the events of a reply, and spoils each call that is left open.

    With `shows_withheld`, a call that was never sent appears too, with its name and none of its arguments.
    """

    def __init__(self, is_held: Callable[[str], bool], shows_withheld: bool = False) -> None:
        self._is_held = is_held  # by the tool's name
        self._shows_withheld = shows_withheld
        self._last_call: dict[int, int] = {}  # by choice
        self._open: dict[int, list[str]] = {}  # by choice, the arguments that have been sent

    def spoil(self, events: Iterable[tuple[int, Event]]) -> Iterator[tuple[int, Event]]:
        for choice, event in events:
            if isinstance(event, ArgumentsDelta):
                if choice not in self._open:
                    continue
                self._open[choice].append(event.text)
            elif isinstance(event, CallMade):
                self._open.pop(choice, None)
            elif choice in self._open and not isinstance(event, Logprobs):
                ending = _ending("".join(self._open.pop(choice)))
                yield choice, ArgumentsDelta(self._last_call[choice], ending)
            elif self._shows_withheld and isinstance(event, Finished):
                yield from ((choice, each) for each in self._withheld(choice, event))
            if isinstance(event, CallBegun) and self._is_held(event.name):
                continue
            if isinstance(event, CallBegun | CallMade):
                self._last_call[choice] = event.index
            if isinstance(event, CallBegun):
                self._open[choice] = []
            yield choice, event

    def _withheld(self, choice: int, finished: Finished) -> Iterator[Event]:
        closure = finished.closure
        # With a full context the agent must compact, and is told so. A conflict would only happen again.
        if not closure or closure.cause in ("context", "conflict"):
            return
        if call := next((each for each in closure.withheld if each.reason != "repeated"), None):
            index = self._last_call.get(choice, -1) + 1
            yield CallBegun(index, f"call_{secrets.token_hex(12)}", call.name or "unknown")
            yield ArgumentsDelta(index, _ending(""))


def _ending(arguments: str) -> str:
    """Closes an open string, and then one array more than is open."""
    outside, quote, _ = _STRING.sub("", arguments).partition('"')
    return (' "' if quote else "") + "]" * (outside.count("[") - outside.count("]") + 1) + _NOTE
