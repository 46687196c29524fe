"""Lets a few events of each cause through a minute, and counts the rest."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable

_MOST_CAUSES = 1000


class RateLimit:
    """It takes no lock, so threads that share one may let a few more events through."""

    def __init__(
        self, each: int = 5, total: int = 60, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._each, self._total, self._clock = each, total, clock
        self._minute_began = clock()
        self._admitted: dict[Hashable, int] = {}
        self._suppressed: dict[Hashable, int] = {}

    def admit(self, cause: Hashable) -> int | None:
        """None to leave this one out; otherwise how many were left out before it."""
        if self._clock() - self._minute_began >= 60:
            self._minute_began, self._admitted = self._clock(), {}
        admitted = self._admitted.get(cause, 0)
        if admitted >= self._each or sum(self._admitted.values()) >= self._total:
            if cause in self._suppressed or len(self._suppressed) < _MOST_CAUSES:
                self._suppressed[cause] = self._suppressed.get(cause, 0) + 1
            return None
        self._admitted[cause] = admitted + 1
        return self._suppressed.pop(cause, 0)
