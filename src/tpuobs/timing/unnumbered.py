"""Finds steps in a loop that has no step marks and logs no training loss."""

from __future__ import annotations

from collections import Counter

from tpuobs.model import stamps
from tpuobs.model.series_names import is_eval
from tpuobs.model.stamps import Stamp
from tpuobs.timing.device import Device

# A loss may be logged rarely, and start-up repeats programs too, so neither is judged at once.
_WAIT = 30 * stamps.SECOND
_MOST_HELD = 100_000
_LEAST_CALLS = 3


def _may_be_a_step(stamp: Stamp) -> bool:
    if isinstance(stamp, stamps.Work):
        return stamp.source == stamps.PROGRAM and not is_eval(stamp.program)
    return isinstance(stamp, stamps.Logged)


class UnnumberedLoop:
    """Holds stamps back until a mark or a loss comes, or until it is clear that none will.

    In that case the steps are those given with other series or, failing that, a count of the
    calls of the program that took the most time.
    """

    def __init__(self) -> None:
        self._held: list[Stamp] = []
        self._source: str | None = None
        self._main_program: str | None = None
        self._calls: Counter[str] = Counter()
        self._due = 0

    def take(self, stamp: Stamp) -> list[Stamp]:
        """The stamps that may now go on."""
        if self._source == stamps.LOSS and getattr(stamp, "source", None) != stamps.SERIES:
            return [stamp]
        if isinstance(stamp, stamps.StepBegin | stamps.Logged) and stamp.source != stamps.SERIES:
            self._source = stamps.LOSS  # or better: nothing is left to do here
        elif self._source is None and (self._held or _may_be_a_step(stamp)):
            self._due = self._due if self._held else stamp.at + _WAIT
            self._held.append(stamp)
            is_last = isinstance(stamp, stamps.End) or len(self._held) > _MOST_HELD
            if stamp.at < self._due and not is_last:
                return []
            self._due = stamp.at + _WAIT
            is_decided = self._choose(least_span=0 if is_last else _WAIT // 2)
            return self._release() if is_decided or is_last else []
        return self._release() + self._numbered(stamp)

    def _choose(self, least_span: int) -> bool:
        if len({held.step for held in self._held if isinstance(held, stamps.Logged)}) > 1:
            self._source = stamps.SERIES
            return True
        device, weights = Device(), Counter[str]()
        calls: dict[str, list[stamps.Work]] = {}
        for work in self._held:
            if isinstance(work, stamps.Work):
                start, end, _ = device.place(work)
                if _may_be_a_step(work):
                    calls.setdefault(work.program, []).append(work)
                    weights[work.program] += end - start + work.calls
        for name, works in calls.items():
            is_repeated = sum(work.calls for work in works) >= _LEAST_CALLS
            if not is_repeated or works[-1].at - works[0].at < least_span:
                del weights[name]
        if weights:
            self._source = stamps.PROGRAM_COUNT
            self._main_program = max(weights, key=weights.__getitem__)
        return bool(weights)

    def _release(self) -> list[Stamp]:
        held, self._held = self._held, []
        return [numbered for stamp in held for numbered in self._numbered(stamp)]

    def _numbered(self, stamp: Stamp) -> list[Stamp]:
        if isinstance(stamp, stamps.Logged) and stamp.source == stamps.SERIES:
            return [stamp] if self._source == stamps.SERIES else []
        if isinstance(stamp, stamps.Work) and self._source in (None, stamps.PROGRAM_COUNT):
            first = self._calls[stamp.program]
            self._calls[stamp.program] += stamp.calls
            if stamp.program == self._main_program:
                counted = stamps.Logged(stamp.at, first, stamps.PROGRAM_COUNT, stamp.calls, False)
                return [stamp, counted]
        return [stamp]
