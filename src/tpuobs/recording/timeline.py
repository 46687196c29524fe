"""Decides when each step was dispatched and completed. docs/recording.md gives the rules.

Calls come in the order in which the training thread made them, and never before the arrays
that they speak of are ready.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tpuobs.recording import intervals
from tpuobs.recording.intervals import Interval, Span, Stretch

_MOST_UNTIMED = 50_000
# This many rising steps, all below the highest, mean that the loop went back.
_STEPS_TO_REWIND = 3


@dataclass
class _Completing:
    """The newest step with a sign of completion. Later calls for it can move that on."""

    step: int
    dispatch: float
    done: float
    watched: bool = False  # its arrays were seen unfinished
    logged: bool = False
    interrupted_by: str | None = None  # a phase that came after it
    follows: str | None = None  # a phase whose own device work its arrays may be waiting for
    # A step that accumulates gradients may log each of its batches.
    fetched: float = 0.0  # when the last batch after a log came
    fed: float = 0.0  # the last such batch that turned out to be this step's
    gaps: list[Stretch] = field(default_factory=list)  # when the device waited for those

    def take_batch(self, ready_at: float) -> None:
        if self.fetched > self.done:
            self.gaps.append((self.done, self.fetched))
        self.fed, self.done = self.fetched, max(self.done, ready_at)

    @property
    def may_go_on(self) -> bool:
        """Whether a later log of it, with no pending arrays, says that it completed later."""
        return not (self.interrupted_by or (self.watched and self.fetched > self.fed))


class Timeline:
    def __init__(self, started: float, emit: Callable[[Interval], None]) -> None:
        self.on_device = False
        self.completed: tuple[int, float] | None = None  # step and time
        self._emit = emit
        self._start = started  # of the interval that is open
        self._last_step: int | None = None  # which ended the interval before
        self._first_step: int | None = None  # seen in the open interval
        self._trusted = False  # whether the open interval began at a true completion
        self._completing: _Completing | None = None
        self._dispatches: dict[int, float] = {}
        self._open_step: int | None = None
        self._spans: list[Span] = []
        self._phase_end = -math.inf
        self._phase_just_ended: str | None = None
        self._unmarked_batches: list[Span] = []
        self._data: list[Span] = []  # not yet counted in a step's data wait
        self._typical: float | None = None  # productive seconds a step, lately
        self._lower_steps: list[int] = []

    def renumber(self) -> None:
        """What was logged before the loop began, such as a parameter count, was no step."""
        if self._last_step is not None:
            self.settle()
        self._completing = self._last_step = self._first_step = self.completed = None
        self.on_device = self._trusted = False

    def enter(self, step: int, at: float) -> None:
        self._phase_just_ended = None
        if self._completing and step > self._completing.step:
            self.settle()
        highest = self._completing.step if self._completing else self._last_step
        if highest is not None and step < highest:
            self._rewind(at)
        if len(self._dispatches) > _MOST_UNTIMED:  # arrays are no longer being logged
            self.account_until(at)
            self.on_device = False
        self._open_step = step
        if self._is_new(step):
            self._dispatches.setdefault(step, max(at, self._phase_end))

    def leave(self, step: int, at: float) -> None:
        self._open_step = None
        if not self.on_device:
            self._advance(step, at, logged=False)

    def span(self, phase: str, start: float, end: float) -> None:
        span, step, completing = Span(phase, start, end), self._open_step, self._completing
        self._spans.append(span)
        self._phase_end = max(self._phase_end, end)
        follows_log = completing and completing.logged and step in (None, completing.step)
        if phase == "data":
            self._data.append(span)
            if completing and follows_log:
                completing.fetched = end
        is_preparation = phase in ("data", "compile")
        if not is_preparation:
            self._phase_just_ended = phase
        if step in self._dispatches and is_preparation:
            self._dispatches[step] = max(self._dispatches[step], end)
        elif completing and follows_log and phase != "data":
            completing.interrupted_by = phase
        if phase == "data" and not self._dispatches:
            self._unmarked_batches.append(span)
        if len(self._spans) > 2 * _MOST_UNTIMED:
            self.account_until(end)

    def numbers(self, step: int, at: float, has_loss: bool) -> None:
        """Plain numbers were logged. If the loss is one, the host has waited for the device."""
        if has_loss or not self.on_device:
            self._advance(step, at, logged=True)
        elif self._is_new(step) and self._completing and step > self._completing.step:
            self.settle()

    def arrays(self, step: int, logged_at: float, ready_at: float, watched: bool) -> None:
        completing = self._completing
        if completing and completing.step == step and completing.interrupted_by:
            # Such as an eval's result, logged just after its block.
            if watched:
                self.span(completing.interrupted_by, logged_at, ready_at)
            return
        if completing and completing.step == step and completing.watched and completing.fetched:
            if watched:
                completing.take_batch(ready_at)
                self.completed = (step, completing.done)
            return
        # Arrays that were ready before these were logged, such as a rate, were not the step.
        begins_the_step = not completing or completing.step != step or completing.done <= logged_at
        if not self.on_device:
            self._switch_to_device(step)
        completing = self._advance(step, ready_at, logged=True)
        follows, self._phase_just_ended = self._phase_just_ended, None
        if completing and watched and (begins_the_step or not completing.watched):
            completing.watched = True
            completing.follows = follows or completing.follows
            if self._open_step in (None, step):  # else it is logged late, after a newer dispatch
                dispatch = max(self._dispatches.get(step, logged_at), self._phase_end)
                if step not in self._dispatches and self._unmarked_batches:
                    dispatch = self._phase_end
                completing.dispatch = dispatch

    def _switch_to_device(self, step: int) -> None:
        """What the host timed so far may have been only dispatches."""
        self.on_device, self._trusted, self._typical = True, False, None
        if self._completing and self._completing.step != step:
            self.settle()
            self._trusted = False

    def _is_new(self, step: int) -> bool:
        if self._last_step is not None and step <= self._last_step:
            return False
        if self._first_step is None:
            self._first_step = step
        return True

    def _advance(self, step: int, at: float, logged: bool) -> _Completing | None:
        completing = self._completing
        if completing and step == completing.step:
            if completing.may_go_on:
                completing.done = max(completing.done, at)
            completing.logged |= logged
        elif (step > completing.step if completing else self._is_new(step)) or self._went_back(
            step, at
        ):
            self.settle()
            self._is_new(step)
            self._lower_steps.clear()
            dispatch = self._dispatches.get(step)
            if dispatch is None:
                batches = self._unmarked_batches
                dispatch = batches[-1].end if batches else self._start
            completing = _Completing(step, dispatch, max(at, self._start), logged=logged)
            self._completing = completing
        else:
            return None
        self.completed = (step, completing.done)
        return completing

    def _went_back(self, step: int, at: float) -> bool:
        lower = self._lower_steps
        if step == self._last_step or (lower and step == lower[-1]):
            return False
        lower[:] = [*lower, step] if not lower or step > lower[-1] else [step]
        if len(lower) < _STEPS_TO_REWIND:
            return False
        self._rewind(at)
        return True

    def _rewind(self, at: float) -> None:
        self.account_until(at)
        self._last_step = None

    def settle_if_quiet(self, now: float, seconds: float) -> None:
        completing = self._completing
        if completing and completing.step != self._open_step and now - completing.done >= seconds:
            self.settle()

    def settle(self) -> None:
        """Closes the open interval at the completion of the newest step."""
        completing, self._completing = self._completing, None
        if completing is None:
            return
        step, done = completing.step, completing.done
        if self._last_step is not None:
            steps = step - self._last_step
        else:
            first = step if self._first_step is None else self._first_step
            steps = step - min(first, step) + 1
        interval = Interval(step, done, steps, done - self._start, timed=self._trusted)
        interval.productive, interval.exposed = self._divide(completing, steps)
        if completing.gaps:
            interval.take_out(completing.gaps, self._spans)
        if not completing.watched and self._hidden_by_a_phase(interval):
            interval.timed = False
            self._credit_typical_steps(interval)
        elif completing.follows and self._took_too_long(interval):
            interval.timed = False
            excess = interval.productive - (self._typical or 0.0) * steps
            interval.expose({completing.follows: excess})
            interval.productive -= excess
            self._typical = None  # in case the steps really have become longer
        elif interval.timed:
            self._typical = interval.productive / steps
        if self._last_step is None and step not in self._dispatches and not completing.watched:
            # With no mark, the first step cannot be told from the start-up before it.
            interval.productive = interval.productive if self._unmarked_batches else 0.0
        self._close(
            interval, max(completing.dispatch, completing.fed) if completing.watched else done
        )
        self._last_step, self._trusted = step, True

    def _divide(self, completing: _Completing, steps: int) -> tuple[float, dict[str, float]]:
        start, done, spans = self._start, completing.done, self._spans
        if steps == 1:
            dispatch, watched = completing.dispatch, completing.watched
            until = dispatch if watched else done
            if len(self._data) > 1 and self._data[1].end <= until:
                batches = [batch for batch in self._data if batch.end <= until]
                return intervals.from_batches(start, done, dispatch, batches, spans, watched)
            if not watched:
                return intervals.synchronous(start, done, dispatch, spans)
        earlier = [at for step, at in self._dispatches.items() if step < completing.step]
        if not self._dispatches and len(self._unmarked_batches) == steps:
            earlier = [self._after_phases(batch.end) for batch in self._unmarked_batches[:-1]]
        if len(earlier) == steps - 1:
            return intervals.from_dispatches(start, done, [*earlier, completing.dispatch], spans)
        if completing.watched:
            return intervals.from_last_dispatch(start, done, completing.dispatch, steps, spans)
        return intervals.synchronous(start, done, start, spans)

    def _after_phases(self, at: float) -> float:
        """A step dispatched during an asynchronous eval runs when that ends."""
        first = self._spans[:8]  # an eval follows the log that began the interval
        return max([at, *(span.end for span in first if span.start < at)])

    def _took_too_long(self, interval: Interval) -> bool:
        return (
            self._typical is not None and interval.productive > 1.5 * self._typical * interval.steps
        )

    def _hidden_by_a_phase(self, interval: Interval) -> bool:
        """Whether a phase that waited for the device, such as a save, swallowed the step."""
        if not interval.exposed:
            return False
        swallowed = interval.interruptions - interval.exposed.get("compile", 0.0)
        if self._typical is None:
            return interval.productive < 0.01 * swallowed
        expected = self._typical * interval.steps
        return interval.productive < 0.5 * min(expected, swallowed)

    def _credit_typical_steps(self, interval: Interval) -> None:
        owed = min((self._typical or 0.0) * interval.steps, interval.seconds) - interval.productive
        longest = max(interval.exposed, key=interval.exposed.__getitem__)
        owed = max(0.0, min(owed, interval.exposed[longest]))
        interval.exposed[longest] -= owed
        interval.productive += owed

    def account_until(self, at: float) -> None:
        """Closes the open interval with no completion, as when the run ends."""
        self.settle()
        at = max(at, self._start)
        interval = Interval(self._last_step, at, 0, at - self._start, timed=False)
        interval.exposed = intervals.exposure([(self._start, at)], self._spans)
        untimed = [step for step in self._dispatches if step != self._open_step]
        if untimed and self._typical is not None:
            free = interval.seconds - sum(interval.exposed.values())
            interval.productive = min(free, len(untimed) * self._typical)
            interval.step = self._last_step = max(untimed)
            interval.steps = len(untimed)
        self._dispatches.clear()
        self._close(interval, at)
        self._trusted = False

    def _close(self, interval: Interval, dispatched: float) -> None:
        if self._spans:
            self._spans = [span for span in self._spans if span.end > interval.end]
            self._unmarked_batches = [b for b in self._unmarked_batches if b.end > dispatched]
        if self._data:
            interval.data_wait = sum(b.end - b.start for b in self._data if b.end <= dispatched)
            self._data = [batch for batch in self._data if batch.end > dispatched]
        if self._dispatches and interval.step is not None:
            last = interval.step
            self._dispatches = {s: at for s, at in self._dispatches.items() if s > last}
        self._start, self._first_step = interval.end, None
        self._emit(interval)
