"""Stamps the moment that logged arrays become ready.

It only polls. A thread that blocks inside JAX aborts the process at exit, and one that reads
values would wait for the GIL and stamp late.
"""

from __future__ import annotations

import threading
import time
from collections import deque

from tpuobs.recording.performance import SHORT_STEP
from tpuobs.recording.values import Pending

_SHORTEST_SLEEP = 0.001
_LONGEST_SLEEP = 0.025
_LOOK_AHEAD_SECONDS = 0.2


class DeviceClock:
    def __init__(self) -> None:
        self._waiting: deque[Pending] = deque()
        self._durations: deque[float] = deque(maxlen=8)
        self._wake = threading.Event()
        self._stopped = False
        self._last_stamp = 0.0
        self._looked_ahead = 0.0
        self._starting = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="tpuobs-clock", daemon=True)

    def watch(self, pending: Pending) -> None:
        self._waiting.append(pending)
        if not self._wake.is_set():
            self._wake.set()
            if self._starting.acquire(blocking=False):  # taken once, and never released
                self._thread.start()

    def catch_up(self) -> None:
        """For a caller that has just waited for the device, which may end in mid-nap here."""
        for pending in self._waiting.copy():
            if pending.ready_at is None and pending.is_ready():
                pending.ready_at = time.monotonic()

    def stop(self, timeout: float) -> None:
        self._stopped = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopped:
            if self._waiting:
                self._poll(self._waiting[0])
                continue
            self._wake.clear()
            if not (self._waiting or self._stopped):
                self._wake.wait()

    def _poll(self, first: Pending) -> None:
        began = max(first.logged_at, self._last_stamp)
        if first.ready_at is not None or first.read:
            self._waiting.popleft()
        elif first.is_ready():
            first.ready_at = self._last_stamp = time.monotonic()
            self._waiting.popleft()
            if self._last_stamp - began > _SHORTEST_SLEEP / 2:
                self._durations.append(self._last_stamp - began)
        else:
            now = time.monotonic()
            if now - max(began, self._looked_ahead) > _LOOK_AHEAD_SECONDS:
                self._look_ahead()
            expected = min(self._durations, default=0.0)
            # Short steps are timed together, so one early step's late stamp costs them nothing.
            nap = (began + expected - now) * (0.9 if expected < SHORT_STEP else 0.5)
            # Once a step is overdue, the error is held to half a percent of its length.
            sleep = max(nap, (now - began) / 200, _SHORTEST_SLEEP)
            time.sleep(min(sleep, _LONGEST_SLEEP))

    def _look_ahead(self) -> None:
        """One slow array must not keep back values, from other devices, that are ready."""
        first, *later = self._waiting.copy()
        ready = [p for p in later[:256] if p.ready_at is None and p.is_ready()]
        self._looked_ahead = time.monotonic()
        if not first.is_ready():
            for pending in ready:
                pending.ready_at = self._looked_ahead
