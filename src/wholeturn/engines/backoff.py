"""How long a supervisor waits before it starts an engine again."""

from dataclasses import dataclass


@dataclass(slots=True)
class Backoff:
    """No wait after a lone crash; a doubling one while the engine keeps dying young."""

    first_s: float = 1.0
    longest_s: float = 30.0
    stable_after_s: float = 60.0
    _next_s: float = 0.0

    def delay_s(self, uptime_s: float) -> float:
        if uptime_s >= self.stable_after_s:
            self._next_s = 0.0
        delay_s = self._next_s
        self._next_s = min(max(2 * delay_s, self.first_s), self.longest_s)
        return delay_s
