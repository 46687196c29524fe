"""The one definition of a run's step time, throughput and MFU: a total over a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from tpuobs.model import catalogue

PER_STEP = (catalogue.STEP_TIME, catalogue.DATA_WAIT, catalogue.HOST_GAP)
PER_SECOND = (catalogue.TOKEN_RATE, catalogue.EXAMPLE_RATE, catalogue.TFLOPS, catalogue.MFU)
FIGURES = PER_STEP + PER_SECOND

# For each figure, its total and what that is divided by: steps or seconds.
Totals = dict[str, list[float]]

Number = TypeVar("Number")  # a float, or an array of them


def weight(name: str, steps: Number, seconds: Number) -> Number:
    """What one row of a `perf/` series counts for, given its steps and the time that they took."""
    return steps if name in PER_STEP else seconds


def add_row(totals: Totals, row: Mapping[str, float]) -> None:
    """Adds a timed row, which has `perf/steps` and `perf/step_time`."""
    steps = row[catalogue.STEPS]
    seconds = steps * row[catalogue.STEP_TIME]
    for name, value in row.items():
        if name in FIGURES:
            add(totals, name, value, weight(name, steps, seconds))


def add(totals: Totals, name: str, value: float, counts_for: float) -> None:
    amount, over = totals.get(name, (0.0, 0.0))
    totals[name] = [amount + value * counts_for, over + counts_for]


def figures(parts: Iterable[Totals]) -> dict[str, float]:
    """The figures of several stretches together, such as a run's attempts."""
    whole: Totals = {}
    for totals in parts:
        for name, (amount, over) in totals.items():
            if over > 0:
                add(whole, name, amount / over, over)
    return {name: whole[name][0] / whole[name][1] for name in FIGURES if name in whole}
