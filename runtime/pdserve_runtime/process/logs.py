"""One log format for every process: a JSON object on each line, or text for a person."""

import json
import logging
import os
import sys
import threading
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from pdserve_runtime.process.redaction import redact, remember_environment

FORMAT_ENV = "PDSERVE_LOG_FORMAT"

request_id: ContextVar[str] = ContextVar("request_id", default="")


def configure(process: str) -> None:
    style = os.environ.get(FORMAT_ENV) or ("text" if sys.stderr.isatty() else "json")
    if style not in ("json", "text"):
        sys.exit(f"{FORMAT_ENV} must be json or text, not {style!r}")
    remember_environment()
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, as_json=style == "json"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # The hub client logs each request, signed URL included.
    for noisy in ("httpx", "httpx2"):
        logging.getLogger(noisy).setLevel(logging.WARNING)
    logging.getLogger("aiohttp.server").addFilter(_without_request_bytes)
    # Python would print these straight to stderr, with any secret that they quote.
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = sys.unraisablehook = _log_uncaught_elsewhere


def adopt(library: str) -> None:
    """Takes away a library's own handler, which would print its lines with nothing hidden."""
    logger = logging.getLogger(library)
    logger.handlers, logger.propagate = [], True
    if logging.lastResort:  # a command that configures no logging prints through this handler
        logging.lastResort.setFormatter(_Formatter(library, as_json=False))


def fields(**values: object) -> dict[str, object]:
    """Wraps values for a logging call's `extra`, so that each becomes a field of the line."""
    return {"fields": values}


def _log_uncaught(*exception: Any) -> None:
    logging.error("uncaught %s", exception[0].__name__, exc_info=exception)


def _log_uncaught_elsewhere(event: Any) -> None:
    if event.exc_type is not SystemExit:
        _log_uncaught(event.exc_type, event.exc_value, event.exc_traceback)


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """Removes aiohttp's quote of a request that it cannot parse, which may hold a prompt or key."""
    kind = record.exc_info and record.exc_info[0]
    if kind and kind.__module__ == "aiohttp.http_exceptions":
        record.msg, record.args, record.exc_info = "malformed HTTP (%s)", (kind.__name__,), None
    return True


class _Formatter(logging.Formatter):
    def __init__(self, process: str, *, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        given = {"request_id": request_id.get()} | getattr(record, "fields", {})
        extra = {
            name: redact(value) if isinstance(value, str) else value
            for name, value in given.items()
            if value != ""
        }
        message = redact(record.getMessage())
        trace = redact(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._as_json:
            line = {"time": time, "level": record.levelname, "process": self._process}
            line["message"] = message
            return json.dumps(line | extra | ({"traceback": trace} if trace else {}))
        words = [time, record.levelname, f"{self._process}:", message]
        words += [f"{name}={value}" for name, value in extra.items()]
        return " ".join(words) + (trace and f"\n{trace}")
