"""The caller's stop strings, in text that arrives in pieces."""

from wholeturn.core.request import Stopping


class StopStrings:
    """Finds the first stop string, and holds back text that may begin one."""

    def __init__(self, stopping: Stopping) -> None:
        self.found: str | None = None
        self._stopping = stopping
        self._strings = [string for string in stopping.strings if string]
        self._held = ""
        self.watching = bool(self._strings)

    def scan(self, text: str, tokens: int) -> str:
        """The text that is safe to send. What may be the start of a stop string is held back."""
        if not self._strings or tokens <= self._stopping.min_tokens:
            return text
        if self.found:
            return ""
        text, self._held = self._held + text, ""
        if hits := [
            (at + len(string), at, string) for string in self._strings if (at := text.find(string)) >= 0
        ]:
            end, start, self.found = min(hits)
            return text[: end if self._stopping.include_stop_string else start]
        safe = min(_overlap_start(text, string) for string in self._strings)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _overlap_start(text: str, string: str) -> int:
    at = max(len(text) - len(string), -1)
    while (at := text.find(string[0], at + 1)) >= 0:
        if string.startswith(text[at:]):
            return at
    return len(text)
