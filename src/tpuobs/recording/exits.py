"""Tells how a process is ending, for a run that is closed at exit rather than by `with`."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any, NoReturn

from tpuobs.recording.identity import is_interactive


def status_of(error: BaseException | None) -> str:
    if isinstance(error, SystemExit):
        return "finished" if error.code in (None, 0) else "failed"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "finished" if error is None or isinstance(error, GeneratorExit) else "failed"


class _NotingExit:
    """Stands in for `sys.exit` while any run is open outside a `with` block."""

    def __init__(self) -> None:
        self.inner = sys.exit
        self.watchers: set[ExitWatch] = set()

    def __call__(self, status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            for watcher in list(self.watchers):
                watcher.exit = (SystemExit(status), time.monotonic())
        self.inner(status)


class ExitWatch:
    """Python keeps an uncaught exception for exit hooks to see, but not an exit code."""

    def __init__(self) -> None:
        self.exit: tuple[SystemExit, float] | None = None
        self._earlier_error = getattr(sys, "last_value", None)
        current: object = sys.exit
        self._noting = current if isinstance(current, _NotingExit) else _NotingExit()
        self._noting.watchers.add(self)
        sys.exit = self._noting

    def stop(self) -> None:
        self._noting.watchers.discard(self)
        current: object = sys.exit
        if current is self._noting and not self._noting.watchers:
            sys.exit = self._noting.inner

    def cause(self, last_activity: float) -> BaseException | None:
        error: BaseException | None = getattr(sys, "last_value", None)
        if error is not self._earlier_error and not is_interactive():
            return error
        # If the loop went on afterwards, that exit was caught.
        return self.exit[0] if self.exit and self.exit[1] >= last_activity else None
