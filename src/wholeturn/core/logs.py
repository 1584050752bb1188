"""Log lines, as text or as JSON, that carry the id of the request being served.

A record may bring named values as `extra={"fields": {...}}`.
"""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

Format = Literal["text", "json"]
request_id: ContextVar[str] = ContextVar("request_id", default="-")
_FORMAT = "WHOLETURN_LOG_FORMAT"  # by which child processes inherit it


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = " ".join(f"{name}={value}" for name, value in getattr(record, "fields", {}).items())
        line = f"{self.formatTime(record)} {record.levelname} [{request_id.get()}] {record.message}"
        return f"{line}: {fields}" if fields else line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "request_id": request_id.get(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
            **({"exception": self.formatException(record.exc_info)} if record.exc_info else {}),
        }
        return json.dumps(line)


def configure(level: str = "info", format: Format | None = None) -> None:
    if format:
        os.environ[_FORMAT] = format
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if os.environ.get(_FORMAT) == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("wholeturn").setLevel(level.upper())
