"""What `profile()` returns: a context manager that is also a decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from tpuobs.recording.profiler import Capture
from tpuobs.recording.tracer import TraceOptions

if TYPE_CHECKING:
    from tpuobs.recording.session import Session

P = ParamSpec("P")
T = TypeVar("T")


class ProfileBlock:
    def __init__(self, find_session: Callable[[], Session | None], wanted: TraceOptions) -> None:
        self._find_session = find_session
        self._wanted = wanted
        self._entered: list[tuple[Session, Capture] | None] = []

    def __enter__(self) -> None:
        session, entered = self._find_session(), None
        if session:
            with session.faults.contained("start a profile"):
                capture = session.profiler.new_capture(self._wanted, session.numbering.step)
                if not session.numbering.in_step:
                    capture.after, capture.first_step = capture.first_step, None
                if session.profiler.begin(capture):
                    entered = (session, capture)
                    session.windows.watch_steps()
        self._entered.append(entered)

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if entered := self._entered.pop():
            session, capture = entered
            with session.faults.contained("stop a profile"):
                capture.last_step = session.numbering.step
                session.profiler.end(capture, wait=kind is not KeyboardInterrupt)
        if error is None and (session_now := self._find_session()):
            session_now.faults.raise_if_strict()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        find_session, wanted = self._find_session, self._wanted

        @functools.wraps(function)
        def profiled(*args: P.args, **kwargs: P.kwargs) -> T:
            with ProfileBlock(find_session, wanted):
                return function(*args, **kwargs)

        return profiled
