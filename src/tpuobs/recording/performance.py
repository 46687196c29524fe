"""Turns timed intervals into the `perf/` series."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tpuobs.journal.writer import JournalWriter
from tpuobs.model import catalogue
from tpuobs.model.records import NO_STEP, Column, Columns
from tpuobs.model.settings import Settings
from tpuobs.recording.devices import Devices
from tpuobs.recording.faults import Faults
from tpuobs.recording.intervals import Interval

# One short step cannot be timed well from another thread, so those are timed together.
SHORT_STEP = 0.018
_WINDOW = 0.2
_MOST_AMOUNTS = 200_000

_HEADLINE = (catalogue.STEP_TIME, catalogue.MFU, catalogue.TOKEN_RATE)


@functools.lru_cache(maxsize=256)
def _columns(names: tuple[str, ...], phases: tuple[str, ...]) -> Columns:
    by_phase = (Column(catalogue.PHASE_SECONDS, (("phase", phase),)) for phase in phases)
    return (*map(Column, names), *by_phase)


def _is_a_jump(interval: Interval, stride: int, step_time: float) -> bool:
    if interval.steps <= 4 * stride:
        return False
    return interval.seconds - interval.interruptions < 0.25 * step_time * interval.steps


class Performance:
    def __init__(
        self,
        settings: Settings,
        journal: JournalWriter,
        faults: Faults,
        wall_offset: float,
        devices: Callable[[], Devices | None],
    ) -> None:
        self.amounts: dict[str, dict[int, float]] = {"tokens": {}, "examples": {}}
        self.sees_data = False
        self._settings = settings
        self._journal = journal
        self._faults = faults
        self._wall_offset = wall_offset
        self._devices = devices
        self._window: Interval | None = None
        self._starting = True
        self._stride: int | None = None  # the steps in the interval before
        self._first_leap: Interval | None = None

    def note_amount(self, name: str, step: int, amount: float) -> None:
        logged = self.amounts[name]
        if len(logged) >= _MOST_AMOUNTS:
            logged.clear()
        logged[step] = amount

    def add(self, interval: Interval) -> None:
        """A step number that leaps, as on a resume, does not mean that those steps were run."""
        if leap := self._first_leap:  # it can be judged only by the interval after it
            self._first_leap = None
            if interval.timed and _is_a_jump(
                leap, interval.steps, interval.seconds / interval.steps
            ):
                leap.timed, leap.steps = False, interval.steps
            self._add(leap)
        if interval.timed:
            if self._stride is None and interval.steps > 1:
                self._first_leap, self._stride = interval, interval.steps
                return
            if self._stride and _is_a_jump(interval, self._stride, self._usual):
                interval.timed, interval.steps = False, self._stride
            self._stride = interval.steps
        self._add(interval)

    @property
    def _usual(self) -> float:
        return float(self._journal.card.latest.get(catalogue.STEP_TIME, 0.0))

    def _add(self, interval: Interval) -> None:
        if not interval.timed:
            self.flush()
            self._write(interval)
            return
        interval.tokens = self._amount("tokens", self._settings.tokens_per_step, interval)
        interval.examples = self._amount("examples", self._settings.examples_per_step, interval)
        window = self._window
        if window is None:
            window = self._window = interval
        else:
            window.absorb(interval)
        stepping = window.seconds - window.interruptions if window.exposed else window.seconds
        if stepping >= _WINDOW or stepping >= SHORT_STEP * window.steps:
            self._window = None
            self._write(window)

    def flush(self) -> None:
        if leap := self._first_leap:
            self._first_leap = None
            self._add(leap)
        window, self._window = self._window, None
        if window:
            # The end of a burst of logs for steps that had all finished.
            window.timed = window.seconds > 0.25 * self._usual * window.steps
            self._write(window)

    def _amount(self, name: str, per_step: float | None, interval: Interval) -> float | None:
        """Steps that logged no amount count as the setting, or else as those that did."""
        logged = self.amounts[name]
        if not logged or interval.step is None:
            return per_step and per_step * interval.steps
        taken = {step: logged.pop(step) for step in list(logged) if step <= interval.step}
        own = [amount for step, amount in taken.items() if step > interval.step - interval.steps]
        usual = per_step or (sum(own) / len(own) if own else None)
        return None if usual is None else sum(own) + usual * (interval.steps - len(own))

    def _write(self, window: Interval) -> None:
        values = self._rates(window) if window.timed else {}
        values[catalogue.STEPS] = window.steps
        rest = max(0.0, window.seconds - window.productive - sum(window.exposed.values()))
        seconds = {"productive": window.productive, **window.exposed}
        unexplained = "startup" if self._starting else "other"
        seconds[unexplained] = seconds.get(unexplained, 0.0) + rest
        self._starting = self._starting and not window.steps
        self._journal.add_row(
            _columns(tuple(values), tuple(seconds)),
            NO_STEP if window.step is None else window.step,
            window.end + self._wall_offset,
            [*values.values(), *seconds.values()],
        )
        card = self._journal.card
        for phase, spent in seconds.items():
            card.seconds[phase] = card.seconds.get(phase, 0.0) + spent
        if catalogue.STEP_TIME in values:
            card.latest |= {name: values[name] for name in _HEADLINE if name in values}

    def _rates(self, window: Interval) -> dict[str, float]:
        stepping = window.seconds - window.interruptions
        if stepping <= 0:
            return {}
        values = {
            catalogue.STEP_TIME: stepping / window.steps,
            catalogue.HOST_GAP: max(0.0, window.seconds - window.productive) / window.steps,
        }
        if self.sees_data:
            values[catalogue.DATA_WAIT] = window.data_wait / window.steps
        if window.tokens is not None:
            values[catalogue.TOKEN_RATE] = window.tokens / stepping
        if window.examples is not None:
            values[catalogue.EXAMPLE_RATE] = window.examples / stepping
        if self._settings.flops_per_step:
            values |= self._flop_rates(self._settings.flops_per_step * window.steps / stepping)
        return values

    def _flop_rates(self, flops_per_second: float) -> dict[str, float]:
        devices = self._devices()
        values = {catalogue.TFLOPS: flops_per_second / devices.count / 1e12} if devices else {}
        peak = self._settings.peak_flops or (devices and devices.peak_flops)
        if peak:
            values[catalogue.MFU] = flops_per_second / peak
        else:
            kind = repr(devices.kind) if devices else "this hardware"
            message = f"the peak FLOP/s of {kind} is not known, so there is no MFU. Set peak_flops."
            self._faults.warn("no_peak", message)
        if peak and flops_per_second > peak:
            message = "MFU came out above 1. flops_per_step and peak_flops are for the whole job."
            self._faults.warn("mfu_above_1", message)
        return values
