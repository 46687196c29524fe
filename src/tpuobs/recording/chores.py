"""A background thread that does small jobs, each at its own interval."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from tpuobs.recording.faults import Faults


class Chore(NamedTuple):
    doing: str  # completes "could not ..."
    seconds: float
    action: Callable[[], object]


class Chores:
    def __init__(self, name: str, faults: Faults, chores: list[Chore]) -> None:
        self._faults = faults
        self._due = dict.fromkeys(chores, 0.0)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"tpuobs-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stopped.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while True:
            for chore, due in self._due.items():
                if due <= time.monotonic() + 0.05:  # near enough, to save a wake-up
                    with self._faults.contained(chore.doing):
                        chore.action()
                    self._due[chore] = time.monotonic() + chore.seconds
            if self._stopped.wait(min(self._due.values()) - time.monotonic()):
                return
