"""A background thread that does small jobs, each at its own interval."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from tpuobs.recording.errors import InternalErrors


class Task(NamedTuple):
    doing: str  # completes "could not ..."
    seconds: float
    action: Callable[[], object]


class PeriodicTasks:
    """Runs each task at once, and then at its interval. A task that raises is run again."""

    def __init__(self, name: str, errors: InternalErrors, tasks: list[Task]) -> None:
        self._errors = errors
        self._due = dict.fromkeys(tasks, 0.0)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"tpuobs-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stopped.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while True:
            for task, due in self._due.items():
                if due <= time.monotonic() + 0.05:  # near enough, to save a wake-up
                    with self._errors.contained(task.doing):
                        task.action()
                    self._due[task] = time.monotonic() + task.seconds
            if self._stopped.wait(min(self._due.values()) - time.monotonic()):
                return
