"""Admission, killable preparation, deadlines and metrics: everything around a turn that does I/O."""

from wholeturn.service.service import Service

__all__ = ["Service"]
