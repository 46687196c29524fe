"""When a destination that has failed is tried again."""

from __future__ import annotations

import random
import time
from typing import NamedTuple

from tpuobs.model import back_off
from tpuobs.model.errors import DeliveryError, TpuobsError

_AFTER_A_LASTING_ERROR = 60.0
_HURRIED = 1.0
_LONGEST_RETRY_AFTER = 300.0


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
    error = _as_delivery_error(cause)
    failures = earlier.failures + 1 if earlier else 1
    pause = back_off.DELIVERY.pause(failures) if error.retryable else _AFTER_A_LASTING_ERROR
    pause *= random.uniform(0.5, 1.0)  # so that a slice's hosts do not all come back at once
    pause = max(pause, min(error.retry_after, _LONGEST_RETRY_AFTER))
    return RetryState(error, failures, time.monotonic(), pause)


def _as_delivery_error(error: Exception) -> DeliveryError:
    """A new one, since a traceback would keep a whole batch in memory."""
    if isinstance(error, DeliveryError):
        return DeliveryError(str(error), retryable=error.retryable, retry_after=error.retry_after)
    if isinstance(error, TpuobsError):
        return DeliveryError(str(error), retryable=False)
    return DeliveryError(repr(error))
