"""The blocks that `run.step` and `run.phase` return."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING

from tpuobs.model import limits
from tpuobs.recording.inbox import ITEM_BYTES, PHASE_ENTER, PHASE_LEAVE, STEP_ENTER, STEP_LEAVE
from tpuobs.recording.values import name_of

if TYPE_CHECKING:
    from tpuobs.recording.session import Session


class StepMark:
    __slots__ = ("_session", "_step")

    def __init__(self, session: Session, step: int) -> None:
        self._session, self._step = session, step

    def __enter__(self) -> None:
        session, step = self._session, self._step
        numbering = session.numbering
        if not numbering.marked:
            numbering.begin_marks()
        numbering.step, numbering.in_step = step, True
        if session.windows.watching:
            session.windows.entering(step)
        session.put((STEP_ENTER, ITEM_BYTES, step, monotonic(), get_ident()))

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        session = self._session
        session.numbering.in_step = False
        session.put((STEP_LEAVE, ITEM_BYTES, self._step, monotonic(), get_ident(), kind is None))
        if session.windows.watching:
            session.windows.leaving(self._step)


class PhaseMark(ContextDecorator):
    def __init__(self, find_session: Callable[[], Session | None], name: str) -> None:
        self._find_session, self._name = find_session, name_of(name)[: limits.NAME_CHARACTERS]

    def __enter__(self) -> None:
        if session := self._find_session():
            session.put((PHASE_ENTER, ITEM_BYTES, self._name, monotonic(), get_ident()))

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if session := self._find_session():
            session.put((PHASE_LEAVE, ITEM_BYTES, self._name, monotonic(), get_ident()))
