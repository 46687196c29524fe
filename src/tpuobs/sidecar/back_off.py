"""How long to leave something alone after it has failed."""

from __future__ import annotations

import random
import time
from typing import NamedTuple

from tpuobs.model.errors import DeliveryError, TpuobsError

_LONGEST = 20.0
_AFTER_A_LASTING_ERROR = 60.0
_HURRIED = 1.0


class Trouble(NamedTuple):
    error: DeliveryError
    failures: int  # in a row
    at: float
    pause: float

    def wait(self, hurry: bool) -> float:
        """The seconds until the next try, or 0."""
        pause = min(self.pause, _HURRIED) if hurry and self.error.passing else self.pause
        return max(0.0, self.at + pause - time.monotonic())


def after(cause: Exception, earlier: Trouble | None) -> Trouble:
    error, failures = _as_delivery_error(cause), earlier.failures + 1 if earlier else 1
    pause = min(0.25 * 2 ** min(failures, 10), _LONGEST)
    pause = pause if error.passing else _AFTER_A_LASTING_ERROR
    pause = max(pause * random.uniform(0.5, 1.0), min(error.retry_after, 300.0))
    return Trouble(error, failures, time.monotonic(), pause)


def _as_delivery_error(error: Exception) -> DeliveryError:
    """A new one, since a traceback would keep a whole batch in memory."""
    if isinstance(error, DeliveryError):
        return DeliveryError(str(error), passing=error.passing, retry_after=error.retry_after)
    if isinstance(error, TpuobsError):
        return DeliveryError(str(error), passing=False)
    return DeliveryError(repr(error))
