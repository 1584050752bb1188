"""What all front ends must agree on: the queue, the quarantine and the metrics.

A lone service holds these itself. With several, their supervisor does, and each calls them through a proxy.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from wholeturn.core.limits import Limits
from wholeturn.core.link import Caller, Functions, methods
from wholeturn.service.admission import Admission
from wholeturn.service.exposition import MetricsHub
from wholeturn.service.quarantine import Quarantine


@dataclass(frozen=True, slots=True)
class SharedState:
    """The parts, or proxies for them."""

    admission: Admission
    quarantine: Quarantine
    hub: MetricsHub | None = None
    reachable: Callable[[], bool] = lambda: True
    front_end: str = field(default_factory=lambda: str(os.getpid()))  # this one's name

    @classmethod
    def here(cls, limits: Limits, hub: MetricsHub | None = None) -> Self:
        return cls(Admission(limits), Quarantine(limits), hub)

    @classmethod
    def behind(cls, supervisor: Caller) -> Self:
        proxy = supervisor.proxy
        return cls(proxy(Admission), proxy(Quarantine), proxy(MetricsHub), lambda: not supervisor.silent)

    def functions(self) -> Functions:
        """What a supervisor answers to those proxies."""
        return methods(self.admission) | methods(self.quarantine) | methods(self.hub)
