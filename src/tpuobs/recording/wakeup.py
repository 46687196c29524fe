"""Wakes a background thread."""

from __future__ import annotations

import contextlib
import queue

_LONGEST_WAIT = 1e9  # seconds; a much longer timeout overflows


class Wakeup:
    """Like `threading.Event`, but `set` takes no lock, so a signal handler may interrupt it."""

    def __init__(self) -> None:
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def wait(self, timeout: float | None = None) -> None:
        """Returns when `set` has been called since the last wait, or the time is up."""
        if timeout is not None and timeout > _LONGEST_WAIT:
            timeout = None
        with contextlib.suppress(queue.Empty):
            self._signals.get(timeout=timeout)
