"""Gives each microsecond between two step completions to one category."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tpuobs.model import stamps
from tpuobs.model.series_names import is_eval
from tpuobs.timing.steps import BUILT_IN_PHASES, Busy, Phase, Segment

PRODUCTIVE = "productive"
OTHER_PROGRAMS = "other programs"

_UNMARKED_MEMORY = 8  # segments

Stretch = tuple[int, int]


@dataclass(slots=True)
class Interval:
    """The time that ended when `step` completed."""

    step: int | None
    source: str | None
    steps: int
    end: int
    spent: dict[str, int]  # by category
    stepping: int  # all of that but interruptions, such as an eval
    data_wait: int | None
    evidence: str | None  # programs, arrays or host
    untimed: str | None  # why its steps have no step time
    measures: list[stamps.Amount | stamps.Setting]


@dataclass
class _Habit:
    """What the loop did in one segment, by which the next one is judged."""

    source: str | None = None
    steps: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # calls of programs, and phases
    ages: dict[str, int] = field(default_factory=dict)  # segments since each of those last came
    routine: set[str] = field(default_factory=set)  # those that come at every step
    main_program: str | None = None


def _counts(segment: Segment) -> Counter[str]:
    counts: Counter[str] = Counter()
    for busy in segment.busy:
        if busy.work.source != stamps.ARRAYS and (not busy.phase or busy.phase.is_training):
            counts[busy.work.program] += busy.work.calls
    for phase in segment.phases:
        if phase.name not in BUILT_IN_PHASES:
            counts[f"phase {phase.name}"] += 1
    return counts


def _habit(segment: Segment, counts: Counter[str], steps: int, before: _Habit) -> _Habit:
    """What is routine has come lately too, and is spread over the turns of the loop."""
    # With no marks, an update or a generator's step may come only every few steps.
    memory = 1 if segment.blocks else _UNMARKED_MEMORY
    ages = {name: age + 1 for name, age in before.ages.items() if age + 1 < memory}
    ages |= dict.fromkeys(counts, 0)
    recurring = [name for name in counts if name in before.ages or name in before.routine]
    if not segment.blocks:  # an eval is routine only if it comes at every single step
        is_dense = steps == 1
        recurring = [n for n in recurring if not is_eval(n) or (is_dense and n in before.counts)]
    most_calls = max((counts[name] for name in recurring), default=0)
    turns = segment.blocks or min(steps // segment.stacked, most_calls)
    main = max(recurring[::-1], key=lambda n: (counts[n] == turns, counts[n]), default=None)
    routine = set(recurring)
    if turns > 1:  # the calls of an eval come all together
        stretches = Counter(name for name, _ in itertools.groupby(_names(segment)))
        routine = {name for name in recurring if name == main or stretches[name] > 1}
    if stamps.PROGRAM_COUNT in (segment.source, before.source):
        # Where steps are only counted, a step may be several segments.
        routine = before.routine | {name for name in counts if not is_eval(name)}
    return _Habit(segment.source, steps, counts, ages, routine, main)


def _names(segment: Segment) -> list[str]:
    """Its programs and phases, in order of dispatch."""
    timed = [(busy.work.at, busy.work.program) for busy in segment.busy]
    timed += [
        (phase.start, f"phase {phase.name}") for phase in segment.phases if phase.name != "data"
    ]
    return [name for _, name in sorted(timed)]


def _category(busy: Busy, routine: set[str], is_marked: bool) -> str:
    program, is_routine = busy.work.program, busy.work.program in routine
    if busy.phase and not busy.phase.is_training:
        return busy.phase.name
    in_step = busy.in_step or busy.phase is not None or not is_marked
    if is_eval(program) and not (is_routine and in_step):
        return "eval"
    if busy.in_step or busy.phase or is_routine:
        return PRODUCTIVE
    is_all_there_is = busy.work.source == stamps.ARRAYS or (busy.measured and not routine)
    return PRODUCTIVE if in_step and is_all_there_is else OTHER_PROGRAMS


class Ledger:
    """Turns segments into intervals, which follow each other with no gap.

    The first step waits for the second: only then can its programs be told from start-up's.
    """

    def __init__(self, start: int, emit: Callable[[Interval], None]) -> None:
        self._start = start
        self._emit = emit
        self._first: Segment | None = None
        self._last: Interval | None = None  # the last with a step of its own
        self._was_cut = False  # steps may have run since then, unnumbered
        self._habit = _Habit()
        self._left_over: list[tuple[str, Stretch]] = []  # what lay beyond the last interval

    def take(self, segment: Segment) -> None:
        first, self._first = self._first, None
        if first and segment.source != first.source:  # it was a log from before the loop
            for busy in first.busy:
                busy.in_step = False
            segment.busy[:0], segment.phases[:0] = first.busy, first.phases
            segment.measures[:0] = first.measures
        elif first:
            self._take_first(first, segment)
        if self._last is None and segment.step is not None:
            self._first = segment
        else:
            self._take_later(segment)

    def _take_first(self, first: Segment, second: Segment) -> None:
        counts = _counts(first)
        ages = dict.fromkeys(counts, 0)
        first.busy = [
            busy
            for busy in first.busy
            # Arrays that start-up logged, such as a count of parameters, were no step.
            if busy.work.source != stamps.ARRAYS
            or busy.in_step
            or busy.phase
            or busy.work.program in (first.source, "eval")
        ]
        if second.step is None or first.step is None:
            self._habit = _Habit(first.source, first.least_steps, counts)
        else:
            stride = max(1, second.step - first.step)
            self._habit = _habit(second, _counts(second), stride, _Habit(counts=counts, ages=ages))
            # A program may also have run before the loop, for an eval or to warm it up.
            allowed = self._habit.counts.copy()
            for position in range(len(first.busy) - 1, -1, -1):
                busy = first.busy[position]
                allowed[busy.work.program] -= busy.work.calls
                if allowed[busy.work.program] < 0 and busy.work.program in self._habit.routine:
                    busy.work = busy.work._replace(program="")
            counts &= self._habit.counts
        steps = min(self._steps_by_calls(first, counts), abs(first.step or 0) + 1)
        self._account(first, steps, "first step")
        self._habit = replace(self._habit, steps=steps, counts=counts, ages=ages)

    def _take_later(self, segment: Segment) -> None:
        counts, last = _counts(segment), self._last
        untimed = segment.untimed
        if segment.step is None or last is None or last.step is None:
            self._account(segment, 0 if segment.blocks else self._steps_by_calls(segment, counts))
            return
        if segment.source != last.source:
            untimed = "steps renumbered"
        elif segment.step <= last.step:
            untimed = "rollback"
        elif self._was_cut:
            untimed = "restore"
        if untimed in (None, "not seen to finish"):
            steps = segment.step - last.step
        else:
            steps = self._steps_by_calls(segment, counts)
        if untimed == "new epoch":  # the calls show whether steps followed the last loss
            if self._habit.main_program and steps == segment.step - last.step:
                untimed = None
            steps = segment.step - last.step
        self._habit = _habit(segment, counts, steps, self._habit)
        self._account(segment, steps, untimed)

    def _steps_by_calls(self, segment: Segment, counts: Counter[str]) -> int:
        """How many steps a segment has where step numbers do not say."""
        least = 0 if segment.step is None else max(segment.least_steps, segment.blocks)
        if segment.step is None and segment.source in (stamps.ANNOTATION, stamps.RUN_STEP):
            return 0
        if not (main := self._habit.main_program):
            return least
        return max(least, counts[main] * self._habit.steps // self._habit.counts[main] or least)

    def _account(self, segment: Segment, steps: int, untimed: str | None = None) -> None:
        routine, is_step = self._habit.routine, segment.step is not None
        is_marked = bool(segment.blocks) or not is_step
        work = [(_category(busy, routine, is_marked), busy) for busy in segment.busy]
        training = [busy for category, busy in work if category == PRODUCTIVE]
        evidence = _evidence(segment, training) if is_step else None
        if evidence == "arrays":
            _allow_for_unseen_calls(segment, training, steps)
        end = max(self._start, training[-1].end if training else 0)
        if evidence in ("host", None):
            end = max(end, segment.completed)

        measured = [(category, busy) for category, busy in work if busy.measured]
        claims = self._left_over + [(category, (busy.start, busy.end)) for category, busy in work]
        claims += _claims_on_idle_time(segment, evidence)
        # The host's work between two calls of an unmarked eval is part of the eval.
        for (category, busy), (next_category, next_busy) in itertools.pairwise(measured):
            if category == next_category != PRODUCTIVE and not busy.phase:
                claims.append((category, (busy.end, next_busy.start)))
        began = segment.began
        if began is None and self._last:
            began = self._start
        if evidence == "host" and began is not None:
            claims.append((PRODUCTIVE, (began, end)))
        if self._last is None:
            first_work = training[0].start if training else segment.began
            claims.append(("startup", (self._start, first_work or end)))

        spent = _divide(self._start, end, claims)
        if self._last is None and OTHER_PROGRAMS in spent:
            spent["startup"] = spent.get("startup", 0) + spent.pop(OTHER_PROGRAMS)
        own = {PRODUCTIVE, "data", "other"}
        own.update(p.name for p in segment.phases if p.is_training or f"phase {p.name}" in routine)
        stepping = sum(length for category, length in spent.items() if category in own)
        if evidence == "host" and not untimed and self._ran_under_a_phase(spent, stepping, steps):
            untimed = "hidden by a phase"
        waits = [phase.end - phase.start for phase in segment.phases if phase.name == "data"]
        step = segment.step
        if step is None and self._last and self._last.step is not None:
            step, untimed = self._last.step + steps, "no loss logged" if steps else None
        interval = Interval(
            *(step, segment.source, steps, end, spent, stepping),
            *(sum(waits) if waits else None, evidence, untimed, segment.measures),
        )
        self._left_over = [claim for claim in claims if claim[1][1] > end]
        self._start, self._was_cut = end, not is_step
        if is_step:
            self._last = interval
        self._emit(interval)

    def _ran_under_a_phase(self, spent: dict[str, int], stepping: int, steps: int) -> bool:
        """Whether a phase that waited for the device, such as a save, took in the step's time."""
        if self._last is None:
            return False
        interruptions = sum(spent.values()) - stepping - spent.get("compile", 0)
        expected = self._last.spent.get(PRODUCTIVE, 0) * steps / self._last.steps
        return 2 * spent.get(PRODUCTIVE, 0) < min(expected, interruptions)


def _evidence(segment: Segment, training: list[Busy]) -> str:
    sources = {busy.work.source for busy in training if busy.measured}
    if sources - {stamps.ARRAYS}:
        return "programs"
    return "arrays" if sources and not segment.waited else "host"


def _allow_for_unseen_calls(segment: Segment, training: list[Busy], steps: int) -> None:
    """Steps and batches that logged nothing are taken to be as long as the one that did."""
    batches = sum(phase.name == "data" for phase in segment.phases)
    calls = max(segment.blocks or steps // segment.stacked, batches)
    first = training[0]
    first.start -= max(0, calls - len(training)) * (first.end - first.start)


def _claims_on_idle_time(segment: Segment, evidence: str | None) -> list[tuple[str, Stretch]]:
    """The host's phases. Where they overlap, a built-in one wins, and else the inner one."""
    claims = []
    for phase in sorted(segment.phases, key=_precedence):
        # Work that could not be seen is no sign of an idle device.
        is_unseen = evidence == "host" or (
            not phase.has_work and (phase.productive or evidence == "arrays")
        )
        category = PRODUCTIVE if phase.is_training and is_unseen else phase.name
        claims.append((category, (phase.start, phase.end)))
    return claims


def _precedence(phase: Phase) -> tuple[int, int]:
    is_interruption = phase.name in BUILT_IN_PHASES and phase.name != "data"
    rank = BUILT_IN_PHASES.index(phase.name) if is_interruption else len(BUILT_IN_PHASES)
    return rank, phase.end - phase.start


def _divide(start: int, end: int, claims: list[tuple[str, Stretch]]) -> dict[str, int]:
    """Each moment goes to the first claim on it, and the rest to `other`."""
    spent = {PRODUCTIVE: 0}
    free = [start, end]  # the edges of the stretches that are still unclaimed
    for category, (low, high) in claims:
        if low >= high or not free:
            continue
        first, last = bisect.bisect_left(free, low), bisect.bisect_right(free, high)
        cuts_low, cuts_high = [low] * (first % 2), [high] * (last % 2)
        if taken := _length(cuts_low + free[first:last] + cuts_high):
            spent[category] = spent.get(category, 0) + taken
            free[first:last] = cuts_low + cuts_high
    spent["other"] = _length(free)
    return spent


def _length(edges: list[int]) -> int:
    return sum(edges[1::2]) - sum(edges[::2])
