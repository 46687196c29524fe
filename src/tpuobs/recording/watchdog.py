"""Notices when the loop stops making progress, and records where every thread is."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections import deque
from typing import TYPE_CHECKING, Any

from tpuobs.model import redact, spelling
from tpuobs.recording import devices
from tpuobs.recording.faults import say
from tpuobs.recording.identity import is_interactive

if TYPE_CHECKING:
    from tpuobs.recording.session import Session

_LEAST_PATIENCE = 30.0
# For start-up, compilation and marked phases, whose length the steps say nothing about.
_LONG_PATIENCE = 1800.0
_MOST_FRAMES, _MOST_THREADS = 30, 40
_JAX_COMPILING = (
    "backend_compile",
    "compile_or_get_cached",
    "trace_to_jaxpr",
    "lower_jaxpr_to_module",
)


class Watchdog:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._position: object = None
        self._moved_at = self._looked_at = time.monotonic()
        self._gaps: deque[float] = deque(maxlen=64)
        self._longest: dict[str, float] = {}  # by phase
        self._waiting_in: str | None = None
        self._is_hung = False

    def look(self) -> None:
        session, now = self._session, time.monotonic()
        recorder, unwatched = session.recorder, now - self._looked_at
        self._looked_at, still = now, now - self._moved_at
        position = (
            session.numbering.step,
            recorder.timeline.completed,
            recorder.sequencer.phases_ended,
        )
        patience = self._patience()
        if unwatched > patience and not self._is_hung:  # this thread could not run either
            self._report(still, frozen=True)
        if position != self._position:
            self._moved(position, now, still)
        else:
            recorder.compiling = still > 0.4 and self._is_compiling()
            self._waiting_in = self._phase()
            patience = self._patience()
            if still > patience and not self._is_hung and self._expects_progress():
                self._report(still, frozen=False)
        session.card.patience = self._patience()

    def _moved(self, position: object, now: float, still: float) -> None:
        if self._is_hung:
            self._session.event("hang_ended", {"seconds": still}, "warning")
            self._session.self_check.set("hang", False)
        elif self._waiting_in:
            self._longest[self._waiting_in] = max(still, self._longest.get(self._waiting_in, 0.0))
        else:
            self._gaps.append(still)
        self._position, self._moved_at, self._is_hung = position, now, False
        self._session.recorder.compiling = False
        self._waiting_in = self._phase()

    def _phase(self) -> str | None:
        """What the loop is in, if that is allowed to take long."""
        recorder = self._session.recorder
        if recorder.compiling or recorder.timeline.completed is None:
            return "compile" if recorder.compiling else "startup"
        if self._session.profiler.at_an_edge:
            return "profile"
        phase = recorder.sequencer.open_phase or recorder.sequencer.awaited_phase
        return None if phase == "data" else phase

    def _patience(self) -> float:
        given, gaps = self._session.settings.hang_timeout, self._gaps or [0.0]
        usual = given or max(_LEAST_PATIENCE, 10 * sorted(gaps)[len(gaps) // 2], 2 * max(gaps))
        if self._waiting_in is None:
            # Until a few steps have been seen, their length is not known.
            return usual if given or len(self._gaps) >= 2 else 10 * usual
        allowed = 10 * given if given and self._waiting_in != "compile" else _LONG_PATIENCE
        return max(allowed, usual, 3 * self._longest.get(self._waiting_in, 0.0))

    def _expects_progress(self) -> bool:
        """A notebook between cells, or a driver that never steps, is not hung."""
        if is_interactive() and not self._session.recorder.sequencer.waiting:
            return False
        return self._session.numbering.step is not None or devices.loaded_jax() is not None

    def _is_compiling(self) -> bool:
        frame = sys._current_frames().get(self._session.recorder.sequencer.stepping_thread)
        names = (f.f_code.co_name for f, _ in traceback.walk_stack(frame)) if frame else ()
        return any(name.startswith(_JAX_COMPILING) for name in names)

    def _report(self, seconds: float, frozen: bool) -> None:
        session, self._is_hung = self._session, True
        completed = session.recorder.timeline.completed
        stacks = _stacks(session.recorder.sequencer.stepping_thread)
        details = {
            "seconds": seconds,
            "frozen": frozen,
            "phase": session.recorder.sequencer.open_phase or self._waiting_in,
            "dispatched": session.numbering.step,
            "completed": completed[0] if completed else None,
            "threads": [] if frozen else stacks,  # after a freeze, they have moved on
        }
        session.event("hang", details, "error")
        session.self_check.set("hang", True, quietly=True)
        say(f"no progress for {spelling.duration(seconds)}. See: tpuobs doctor {session.card.run}")


def _stacks(stepping: int) -> list[dict[str, Any]]:
    """The stepping thread first. Each stack ends with its innermost frame."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    found = []
    for ident, frame in sorted(sys._current_frames().items(), key=lambda item: item[0] != stepping):
        if not (name := names.get(ident, str(ident))).startswith("tpuobs-"):
            stack = traceback.extract_stack(frame, _MOST_FRAMES)
            lines = [
                f"{f.filename}:{f.lineno} in {f.name}: {f.line or ''}".rstrip(": ") for f in stack
            ]
            found.append({"name": name, "stack": [redact.mask_text(line[:300]) for line in lines]})
    return found[:_MOST_THREADS]
