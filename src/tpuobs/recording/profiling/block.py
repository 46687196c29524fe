"""What `profile()` returns: a context manager that is also a decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tpuobs.recording.profiling.capture_schedule import CaptureSchedule
from tpuobs.recording.profiling.profiler import Capture
from tpuobs.recording.profiling.tracer import TraceOptions

P = ParamSpec("P")
T = TypeVar("T")


class ProfileBlock:
    """May be entered again while it is open. The inner capture then fails with a warning."""

    def __init__(
        self, find_captures: Callable[[], CaptureSchedule | None], wanted: TraceOptions
    ) -> None:
        self._find_captures = find_captures
        self._wanted = wanted
        self._entered: list[tuple[CaptureSchedule, Capture] | None] = []

    def __enter__(self) -> None:
        captures, entered = self._find_captures(), None
        if captures:
            with captures.errors.contained("start a profile"):
                capture = captures.profiler.new_capture(self._wanted, captures.loop.step)
                if not captures.loop.in_step:
                    capture.after, capture.first_step = capture.first_step, None
                if captures.profiler.begin(capture):
                    entered = (captures, capture)
                    captures.watch_steps()
        self._entered.append(entered)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if entered := self._entered.pop():
            captures, capture = entered
            with captures.errors.contained("stop a profile"):
                capture.last_step = captures.loop.step
                captures.profiler.end(capture, wait=kind is not KeyboardInterrupt)
        if error is None and (current := self._find_captures()):
            current.errors.raise_if_strict()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        find_captures, wanted = self._find_captures, self._wanted

        @functools.wraps(function)
        def profiled(*args: P.args, **kwargs: P.kwargs) -> T:
            with ProfileBlock(find_captures, wanted):
                return function(*args, **kwargs)

        return profiled
