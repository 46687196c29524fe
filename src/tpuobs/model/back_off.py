"""How long to wait before trying again something that keeps failing."""

from __future__ import annotations

from typing import NamedTuple

# Far beyond any longest pause, and small enough that the power cannot overflow.
_MOST_DOUBLINGS = 32


class BackOff(NamedTuple):
    """A pause, in seconds, that doubles with each failure in a row."""

    first: float
    longest: float

    def pause(self, failures: int) -> float:
        if failures < 1:
            return 0.0
        return min(self.first * 2.0 ** min(failures - 1, _MOST_DOUBLINGS), self.longest)


DELIVERY = BackOff(first=0.5, longest=20.0)
SDK_CHILD = BackOff(first=0.5, longest=30.0)
SIDECAR_START = BackOff(first=5.0, longest=300.0)
