"""The blocks that `run.step` and `run.phase` return."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator

from tpuobs.model import limits
from tpuobs.recording.loop import Loop
from tpuobs.recording.profiling.capture_schedule import CaptureSchedule
from tpuobs.recording.values.flatten import name_of


class StepMark:
    """One use of `run.step`, or of JAX's step annotation."""

    __slots__ = ("_captures", "_given", "_loop", "_source", "_step")

    def __init__(self, loop: Loop, captures: CaptureSchedule, step: int, source: str) -> None:
        self._loop, self._captures, self._given, self._source = loop, captures, step, source
        self._step: int | None = None

    def __enter__(self) -> None:
        step = self._step = self._loop.enter_step(self._given, self._source)
        if step is not None:
            if self._captures.watching:
                self._captures.entering(step)
            self._loop.begin_step(step, self._source)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if self._step is not None:
            self._loop.leave_step(completed=kind is None)
            if self._captures.watching:
                self._captures.leaving(self._step)


class PhaseMark(ContextDecorator):
    """It keeps no state and finds the run at each use, so it can decorate a function."""

    def __init__(
        self, find_loop: Callable[[], Loop | None], name: str, productive: bool | None = None
    ) -> None:
        self._find_loop, self._name = find_loop, name_of(name)[: limits.NAME_CHARACTERS]
        self._productive = None if productive is None else bool(productive)

    def __enter__(self) -> None:
        if loop := self._find_loop():
            loop.enter_phase(self._name, self._productive)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if loop := self._find_loop():
            loop.leave_phase(self._name)
