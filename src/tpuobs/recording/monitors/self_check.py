"""The faults that one trainer can see for itself, as events and as alerts on its card."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Mapping

from tpuobs.model import thresholds
from tpuobs.recording.emitter import Emitter
from tpuobs.recording.snapshot import LoopSnapshot, Written

_WINDOW_SECONDS, _WINDOW_STEPS = 10.0, 10
_RECENT_SECONDS = 600.0


class SelfCheck:
    """`look` runs on the monitor thread, and `compiled` on whichever thread compiled."""

    def __init__(self, emitter: Emitter, snapshot: Callable[[], LoopSnapshot]) -> None:
        self._emitter, self._snapshot = emitter, snapshot
        self._raised: set[str] = set()
        self._window: tuple[Mapping[str, float], int] | None = None  # totals and step at its start
        self._non_finite_losses = 0
        self._compiles: deque[tuple[float, str, int]] = deque(maxlen=1000)

    def compiled(self, function: str) -> None:
        loop = self._snapshot()
        step, first = loop.step, loop.written.first_step
        if step is not None and first is not None and step > first + 1:
            self._compiles.append((time.monotonic(), function, step))

    def look(self) -> None:
        written = self._snapshot().written
        before, self._non_finite_losses = self._non_finite_losses, written.non_finite_losses
        self._set(
            "non_finite",
            written.non_finite_losses > before or not math.isfinite(written.latest_loss or 0),
        )
        steps_by_function: dict[str, set[int]] = {}
        for at, function, step in self._compiles.copy():
            if at > time.monotonic() - _RECENT_SECONDS:
                steps_by_function.setdefault(function, set()).add(step)
        most = max(map(len, steps_by_function.values()), default=0)
        self._set("recompilation", most >= thresholds.RECOMPILATIONS)
        self._look_at_input(written)

    def _look_at_input(self, written: Written) -> None:
        totals, step = written.seconds, written.completed
        if step is None or not totals:
            return
        before, first = self._window = self._window or (totals, step)
        spent = {
            name: totals.get(name, 0) - before.get(name, 0)
            for name in ("data", "productive", "other")
        }
        if sum(spent.values()) >= _WINDOW_SECONDS and abs(step - first) >= _WINDOW_STEPS:
            self._set("input_bound", spent["data"] / sum(spent.values()) > thresholds.INPUT_BOUND)
            self._window = (totals, step)

    def _set(self, kind: str, is_raised: bool) -> None:
        if is_raised != (kind in self._raised):
            self._raised ^= {kind}
            self._emitter.alert(kind, is_raised)
            if is_raised:
                self._emitter.event("finding", {"kind": kind}, "warning")
