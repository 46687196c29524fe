"""The faults that one trainer can see for itself, as events and as alerts on its card."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import TYPE_CHECKING

from tpuobs.model import thresholds

if TYPE_CHECKING:
    from tpuobs.recording.session import Session

_WINDOW_SECONDS, _WINDOW_STEPS = 10.0, 10
_RECENT_SECONDS = 600.0


class SelfCheck:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._window: tuple[dict[str, float], int] | None = None  # totals and step at its start
        self._non_finite_losses = 0
        self._compiles: deque[tuple[float, str, int]] = deque(maxlen=1000)

    def set(self, kind: str, is_raised: bool, *, quietly: bool = False) -> None:
        card = self._session.card
        if is_raised != (kind in card.alerts):
            card.alerts = sorted({*card.alerts} ^ {kind})
            if is_raised and not quietly:
                self._session.event("finding", {"kind": kind}, "warning")

    def compiled(self, function: str) -> None:
        step, first = self._session.numbering.step, self._session.card.first_step
        if step is not None and first is not None and step > first + 1:
            self._compiles.append((time.monotonic(), function, step))

    def look(self) -> None:
        scribe = self._session.recorder.scribe
        before, self._non_finite_losses = self._non_finite_losses, scribe.non_finite_losses
        self.set(
            "non_finite",
            self._non_finite_losses > before or not math.isfinite(scribe.latest_loss or 0),
        )
        steps_by_function: dict[str, set[int]] = {}
        for at, function, step in self._compiles.copy():
            if at > time.monotonic() - _RECENT_SECONDS:
                steps_by_function.setdefault(function, set()).add(step)
        most = max(map(len, steps_by_function.values()), default=0)
        self.set("recompilation", most >= thresholds.RECOMPILATIONS)
        self._look_at_input()

    def _look_at_input(self) -> None:
        card = self._session.card
        totals, step = dict(card.seconds), card.last_step
        if step is None or not totals:
            return
        before, first = self._window = self._window or (totals, step)
        spent = {
            name: totals.get(name, 0) - before.get(name, 0)
            for name in ("data", "productive", "other")
        }
        if sum(spent.values()) >= _WINDOW_SECONDS and abs(step - first) >= _WINDOW_STEPS:
            self.set("input_bound", spent["data"] / sum(spent.values()) > thresholds.INPUT_BOUND)
            self._window = (totals, step)
