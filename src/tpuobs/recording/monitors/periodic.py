"""A background thread that does small jobs, each at its own interval."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tpuobs.recording.errors import InternalErrors
from tpuobs.recording.wakeup import Wakeup

# A task that is due this soon is run now, to save a wake-up.
_NEAR_ENOUGH_SECONDS = 0.05


class Task(NamedTuple):
    doing: str  # completes "could not ..."
    seconds: float
    action: Callable[[], object]


class PeriodicTasks:
    """Runs each task at once, and then at its interval. A task that raises is run again."""

    def __init__(self, name: str, errors: InternalErrors, tasks: list[Task]) -> None:
        self._errors = errors
        self._due = dict.fromkeys(tasks, 0.0)
        self._once: deque[tuple[str, Callable[[], object], Wakeup]] = deque()
        self._stopped = False
        self._wakeup = Wakeup()
        self._thread = threading.Thread(target=self._run, name=f"tpuobs-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, doing: str, action: Callable[[], object], timeout: float) -> None:
        """Gives a deadline to something that has none, by running it on this thread.

        A new thread would not do, since Python starts none once it is exiting.
        """
        done = Wakeup()
        self._once.append((doing, action, done))
        self._wakeup.set()
        done.wait(timeout)

    def stop(self, timeout: float) -> None:
        self._stopped = True
        self._wakeup.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while True:
            self._run_due_tasks()
            self._wakeup.wait(max(0.0, min(self._due.values()) - time.monotonic()))
            while self._once:
                doing, action, done = self._once.popleft()
                with self._errors.contained(doing):
                    action()
                done.set()
            if self._stopped:
                return

    def _run_due_tasks(self) -> None:
        for task, due in self._due.items():
            if due <= time.monotonic() + _NEAR_ENOUGH_SECONDS:
                with self._errors.contained(task.doing):
                    task.action()
                self._due[task] = time.monotonic() + task.seconds
