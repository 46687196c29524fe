"""How long to leave something alone after it has failed."""

from __future__ import annotations

import random
import time
from typing import NamedTuple

from tpuobs.model.errors import DeliveryError, TpuobsError

_LONGEST = 20.0
_AFTER_A_LASTING_ERROR = 60.0
_HURRIED = 1.0


class RetryState(NamedTuple):
    error: DeliveryError
    failures: int  # in a row
    at: float
    pause: float

    def wait(self, hurry: bool) -> float:
        """The seconds until the next try, or 0."""
        pause = min(self.pause, _HURRIED) if hurry and self.error.retryable else self.pause
        return max(0.0, self.at + pause - time.monotonic())


def after(cause: Exception, earlier: RetryState | None) -> RetryState:
    error, failures = _as_delivery_error(cause), earlier.failures + 1 if earlier else 1
    pause = min(0.25 * 2 ** min(failures, 10), _LONGEST)
    pause = pause if error.retryable else _AFTER_A_LASTING_ERROR
    pause = max(pause * random.uniform(0.5, 1.0), min(error.retry_after, 300.0))
    return RetryState(error, failures, time.monotonic(), pause)


def _as_delivery_error(error: Exception) -> DeliveryError:
    """A new one, since a traceback would keep a whole batch in memory."""
    if isinstance(error, DeliveryError):
        return DeliveryError(str(error), retryable=error.retryable, retry_after=error.retry_after)
    if isinstance(error, TpuobsError):
        return DeliveryError(str(error), retryable=False)
    return DeliveryError(repr(error))
