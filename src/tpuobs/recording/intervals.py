"""Divides the time between two step completions among the things that it went on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

Stretch = tuple[float, float]

# Where phases overlap, the earliest here takes the time. Named phases come before `data`.
_PRIORITY = {"compile": 0, "restore": 1, "checkpoint": 2, "eval": 3, "profile": 4, "data": 6}
# Batches that come closer together than this were gathered for one dispatch.
_DISPATCH_SECONDS = 0.0002


class Span(NamedTuple):
    phase: str
    start: float
    end: float


@dataclass
class Interval:
    """The stretch that ended when `step` completed."""

    step: int | None
    end: float
    steps: int
    seconds: float
    productive: float = 0.0
    exposed: dict[str, float] = field(default_factory=dict)  # phase time with nothing in flight
    data_wait: float = 0.0
    tokens: float | None = None
    examples: float | None = None
    timed: bool = True  # False where the steps' own length cannot be known

    @property
    def interruptions(self) -> float:
        return sum(self.exposed.values()) - self.exposed.get("data", 0.0)

    def take_out(self, idle: list[Stretch], spans: Sequence[Span]) -> None:
        """For stretches that were taken to be in flight, and were not."""
        self.productive = max(0.0, self.productive - sum(end - start for start, end in idle))
        self.expose(exposure(idle, spans))

    def expose(self, seconds_by_phase: dict[str, float]) -> None:
        for phase, seconds in seconds_by_phase.items():
            self.exposed[phase] = self.exposed.get(phase, 0.0) + seconds

    def absorb(self, later: Interval) -> None:
        self.step, self.end = later.step, later.end
        self.steps += later.steps
        self.seconds += later.seconds
        self.productive += later.productive
        self.data_wait += later.data_wait
        self.expose(later.exposed)
        self.tokens = _both(self.tokens, later.tokens)
        self.examples = _both(self.examples, later.examples)


def _both(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


def _union(stretches: list[Stretch]) -> list[Stretch]:
    merged: list[Stretch] = []
    for start, end in sorted(stretches):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _take(free: list[Stretch], wanted: list[Stretch]) -> tuple[float, list[Stretch]]:
    """How much of `free` lies within `wanted`, and what is left. Both are sorted and disjoint."""
    taken, left, first = 0.0, [], 0
    for start, end in free:
        while first < len(wanted) and wanted[first][1] <= start:
            first += 1
        position = first
        while position < len(wanted) and wanted[position][0] < end:
            low, high = max(wanted[position][0], start), min(wanted[position][1], end)
            if low > start:
                left.append((start, low))
            taken += high - low
            start = high
            position += 1
        if start < end:
            left.append((start, end))
    return taken, left


def exposure(idle: list[Stretch], spans: Sequence[Span]) -> dict[str, float]:
    """The seconds of `idle` that each phase covers."""
    if not spans:
        return {}
    by_phase: dict[str, list[Stretch]] = {}
    for phase, start, end in spans:
        by_phase.setdefault(phase, []).append((start, end))
    exposed = {}
    for phase in sorted(by_phase, key=lambda name: _PRIORITY.get(name, 5)):
        seconds, idle = _take(idle, _union(by_phase[phase]))
        if seconds > 0:
            exposed[phase] = seconds
    return exposed


def from_dispatches(
    start: float, done: float, dispatches: Sequence[float], spans: Sequence[Span]
) -> tuple[float, dict[str, float]]:
    """Productive and exposed seconds, given when every step of the interval was dispatched."""
    count = len(dispatches)
    begins = [min(max(dispatch, start), done) for dispatch in dispatches]
    length = min((done - begin) / (count - position) for position, begin in enumerate(begins))
    idle, free_at = [], start
    for begin in begins:
        if begin > free_at:
            idle.append((free_at, begin))
        free_at = max(begin, free_at) + length
    return length * count, exposure(idle, spans)


def from_last_dispatch(
    start: float, done: float, dispatch: float, steps: int, spans: Sequence[Span]
) -> tuple[float, dict[str, float]]:
    """The same where only the last step's dispatch is known, as when every tenth is logged."""
    dispatch = min(max(dispatch, start), done)
    exposed = exposure([(start, dispatch)], spans)
    data = exposed.pop("data", 0.0)
    free = done - start - sum(exposed.values())
    productive = min(free, steps * (done - dispatch))
    if min(data, free - productive) > 0:
        exposed["data"] = min(data, free - productive)
    return productive, exposed


def synchronous(
    start: float, done: float, dispatch: float, spans: Sequence[Span]
) -> tuple[float, dict[str, float]]:
    """The same where the host waited for the device, so that no phase overlapped it."""
    dispatch = min(max(dispatch, start), done)
    in_flight = done - dispatch - sum(exposure([(dispatch, done)], spans).values())
    return max(in_flight, 0.0), exposure([(start, done)], spans)


def from_batches(
    start: float,
    done: float,
    dispatch: float,
    batches: Sequence[Span],
    spans: Sequence[Span],
    watched: bool,
) -> tuple[float, dict[str, float]]:
    """The same for one step that took several batches, as in gradient accumulation."""
    if watched:
        known = from_dispatches(start, done, [dispatch], spans)
    else:
        known = synchronous(start, done, batches[0].end, spans)
    pauses = sorted(later.start - earlier.end for earlier, later in pairwise(batches))
    pause = pauses[len(pauses) // 2]
    if pause < _DISPATCH_SECONDS or any(span.phase != "data" for span in spans):
        return known
    dispatches = [*(batch.end for batch in batches[:-1]), max(dispatch, batches[-1].end)]
    one_by_one = from_dispatches(start, done, dispatches, spans)
    waited_for_each = not watched and pause > 0.5 * one_by_one[0] / len(batches)
    return known if waited_for_each or known[0] > one_by_one[0] else one_by_one
