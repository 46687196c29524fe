"""Feeds the timeline in order, holding back whatever follows arrays that are not yet ready."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from tpuobs.model import limits
from tpuobs.recording.timeline import Timeline
from tpuobs.recording.values import Pending

_LONGEST_BACKLOG = 200_000
_DEEPEST_MARKS = 64

# The ledger's own categories: a phase by one of these names would be mistaken for it.
_RESERVED = frozenset(("productive", "other", "startup", "down", "stalled", "redone"))


class Sequencer:
    def __init__(self, timeline: Timeline, thread: int) -> None:
        self.stepping_thread = thread
        self.sees_data = False
        self.phases_ended = 0  # other than data
        self.awaited_phase: str | None = None  # whose arrays the device is working on
        self.resolved_steps: dict[Pending, int | None] = {}
        self._timeline = timeline
        self._marks_steps = False
        self._backlog: deque[tuple[Pending | None, Callable[..., None], tuple[Any, ...]]] = deque()
        # For each thread, the marks that it is inside. A step is (None, time).
        self._open: dict[int, list[tuple[str | None, float]]] = {}
        self._phases: set[str] = set()

    @property
    def waiting(self) -> bool:
        return bool(self._backlog)

    @property
    def open_phase(self) -> str | None:
        marks = self._open.get(self.stepping_thread)
        return marks[-1][0] if marks else None

    def then(self, call: Callable[..., None], *arguments: Any) -> None:
        if self._backlog:
            self._backlog.append((None, call, arguments))
        else:
            call(*arguments)

    def release(self, *, everything: bool = False) -> None:
        backlog = self._backlog
        while backlog:
            pending, call, arguments = backlog[0]
            unready = pending is not None and not pending.read
            if unready and not everything and len(backlog) < _LONGEST_BACKLOG:
                self.awaited_phase = arguments[-1]
                return
            backlog.popleft()
            if not unready:
                call(*arguments)
        self.awaited_phase = None

    def enter_step(self, step: int, at: float, thread: int) -> None:
        self.stepping_thread, self._marks_steps = thread, True
        self._push(thread, None, at)
        self.then(self._timeline.enter, step, at)

    def leave_step(self, step: int, at: float, thread: int, completed: bool) -> None:
        self._pop(thread, None)
        if completed:
            self.then(self._timeline.leave, step, at)

    def enter_phase(self, name: str, at: float, thread: int) -> None:
        self._push(thread, name, at)

    def leave_phase(self, name: str, at: float, thread: int) -> None:
        start = self._pop(thread, name)
        if start is not None:
            self.span(name, start, at, thread)

    def leave_all_phases(self, at: float) -> None:
        for name, _ in self._open.get(self.stepping_thread, [])[::-1]:
            if name is not None:
                self.leave_phase(name, at, self.stepping_thread)

    def span(self, name: str, start: float, end: float, thread: int) -> None:
        if thread != self.stepping_thread:
            return
        if name == "data":
            if self.open_phase in ("eval", "checkpoint", "restore"):  # such as an eval's own loader
                return
            self.sees_data = True
        else:
            self.phases_ended += 1
        self.then(self._timeline.span, self._category(name), start, end)

    def logged(
        self,
        step: int | None,
        at: float,
        thread: int,
        pending: Pending | None,
        has_loss: bool = False,
    ) -> None:
        """`step` is None if it is itself one of the pending arrays."""
        marks = self._open.get(thread)
        phase = marks[-1][0] if marks else None
        if thread != self.stepping_thread:
            completed = self._timeline.completed
            is_newest = step is None or completed is None or step > completed[0]
            if self._marks_steps or phase is not None or not is_newest:
                return
            self.stepping_thread = thread
        if pending is not None:
            self._backlog.append((pending, self._arrays_ready, (pending, step, phase)))
        elif phase is None and step is not None:
            self.then(self._timeline.numbers, step, at, has_loss)

    def _arrays_ready(self, pending: Pending, step: int | None, phase: str | None) -> None:
        if step is None:
            step = self.resolved_steps.pop(pending, None)
        if pending.ready_at is None or not pending.timed:
            return
        if phase is not None:
            self.phases_ended += 1
            self._timeline.span(self._category(phase), pending.logged_at, pending.ready_at)
        elif step is not None:
            self._timeline.arrays(step, pending.logged_at, pending.ready_at, pending.watched)

    def _category(self, name: str) -> str:
        if name not in self._phases:
            if len(self._phases) >= limits.PHASES_PER_RUN:
                return "further phases"
            self._phases.add(name)
        return f"{name} phase" if name in _RESERVED else name

    def _push(self, thread: int, name: str | None, at: float) -> None:
        marks = self._open.setdefault(thread, [])
        marks.append((name, at))
        del marks[:-_DEEPEST_MARKS]

    def _pop(self, thread: int, name: str | None) -> float | None:
        marks = self._open.get(thread, [])
        for position in range(len(marks) - 1, -1, -1):
            if marks[position][0] == name:
                start = marks.pop(position)[1]
                if not marks:
                    del self._open[thread]
                return start
        return None
