"""Records Python `logging` warnings and errors as events.

This wraps the record factory. A handler on the root logger would turn the user's later
`basicConfig()` into a no-op, and silence the default output.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any

from tpuobs.model.rate_limit import RateLimit

Record = Callable[[str, dict[str, Any], str], None]


class LogEvents:
    """The record factory while a run is open. It is called on whichever thread logs."""

    def __init__(self, record: Record, on_dropped: Callable[[], None]) -> None:
        self._record: Record | None = record
        self._on_dropped = on_dropped
        self._limit = RateLimit()
        self._busy = threading.local()
        self._inner = logging.getLogRecordFactory()
        logging.setLogRecordFactory(self)

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        made = self._inner(*args, **kwargs)
        if (made.levelno or 0) >= logging.WARNING and not vars(self._busy):
            self._busy.now = True  # formatting an argument may log in its turn
            with contextlib.suppress(Exception):  # logging reports a bad format itself
                self._keep(made)
            del self._busy.now
        return made

    def _keep(self, made: logging.LogRecord) -> None:
        if self._record is None:
            return
        suppressed = self._limit.admit((made.pathname, made.lineno))
        if suppressed is None:
            self._on_dropped()
            return
        details: dict[str, Any] = {"logger": made.name, "message": made.getMessage()}
        if suppressed:
            details["suppressed"] = suppressed
        if made.exc_info and made.exc_info[1]:
            details["traceback"] = "".join(traceback.format_exception(made.exc_info[1]))
        self._record("log", details, "error" if made.levelno >= logging.ERROR else "warning")

    def stop(self) -> None:
        self._record = None
        # A factory set after ours still calls ours, which now only passes records on.
        factory = logging.getLogRecordFactory()
        while isinstance(factory, LogEvents) and factory._record is None:
            factory = factory._inner
        logging.setLogRecordFactory(factory)
