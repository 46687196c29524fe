"""A loss that is not finite, or that spikes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from tpuobs.diagnosis.findings.base import AttemptData, Finding, Traits, stretches
from tpuobs.model.formatting import json_number
from tpuobs.model.records import Column
from tpuobs.reading.history import is_own
from tpuobs.reading.journals import Floats

_BLOCK = 16
# A spike is this many deviations, and this share, above the recent median.
_DEVIATIONS, _RISE = 10, 0.25
_MOST = 5


class NonFiniteEvidence(TypedDict):
    series: str
    value: float | str
    recovered: bool


class SpikeEvidence(TypedDict):
    series: str
    before: float
    peak: float


def find(data: AttemptData) -> Iterator[Finding]:
    loss = Column(data.history.loss or "")
    broken = list(_non_finite(data, loss))
    yield from broken or _other_non_finite(data)
    if journal := next((journal for journal in data.trainers if loss in journal.blocks), None):
        steps, _, values = journal.column(loss)
        spikes = sorted(_spikes(data, loss.name, steps, values), key=lambda found: -found[0])
        for _, spike in spikes[:_MOST]:
            if not any(0 <= (f.step or 0) - (spike.last_step or 0) <= _BLOCK for f in broken):
                yield spike


def _time_of(data: AttemptData, first: float, last: float) -> float:
    return (last - first + 1) * data.ledger.aligned.reference.usual_step


def _non_finite(data: AttemptData, loss: Column) -> Iterator[Finding]:
    found: list[Finding] = []
    for journal in data.trainers:
        steps, _, values = journal.column(loss)
        for stretch in list(stretches(~np.isfinite(values), 1, bridge=_BLOCK))[:_MOST]:
            first, last, lasts = (
                steps[stretch.start],
                steps[stretch.stop - 1],
                stretch.stop == len(steps),
            )
            value = json_number(float(values[stretch.start]))
            finding = Finding(
                "non_finite",
                data.severity_of_an_ending if lasts else "warning",
                f"{loss.name} became {value} at step {first:.0f}, and "
                + ("has stayed so." if lasts else f"recovered after step {last:.0f}."),
                "Resume from an earlier checkpoint with a lower rate or clipping, "
                "and look at that batch.",
                NonFiniteEvidence(series=loss.name, value=value, recovered=not lasts),
                traits=Traits(subject=loss.name),
                step=int(first),
                last_step=int(last),
                seconds_lost=_time_of(data, first, last),
            )
            found.append(finding.on(journal.card))
    kept: list[Finding] = []
    for finding in sorted(
        found, key=lambda f: (f.step or 0, f.rank or 0)
    ):  # it spreads from the first
        if not (kept and kept[-1].overlaps(finding)):
            kept.append(finding)
    return iter(kept)


def _other_non_finite(data: AttemptData) -> Iterator[Finding]:
    """Only a series that was finite and no longer is. An early infinite norm is usual."""
    journal = data.trainers[0]
    for column, blocks in journal.blocks.items():
        if is_own(column.name) or all(np.isfinite(rows.last(at)) for rows, at in blocks[-8:]):
            continue
        steps, _, values = journal.column(column)
        if len(finite := np.flatnonzero(np.isfinite(values))) and finite[-1] < len(values) - 3:
            step, value = int(steps[finite[-1] + 1]), json_number(float(values[-1]))
            message = f"{column} has been {value} since step {step}."
            advice = "Look for a division by zero or an overflow before it reaches the loss."
            evidence = NonFiniteEvidence(series=str(column), value=value, recovered=False)
            traits = Traits(subject=str(column))
            yield Finding(
                "non_finite", "warning", message, advice, evidence, step=step, traits=traits
            ).on(journal.card)
            return


def _spikes(
    data: AttemptData, name: str, steps: Floats, values: Floats
) -> Iterator[tuple[float, Finding]]:
    """Each spike, with its peak."""
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    if len(values) <= _BLOCK:
        return
    blocks = values[: len(values) - len(values) % _BLOCK].reshape(-1, _BLOCK)
    level = np.median(blocks, axis=1)
    spread = 1.4826 * np.median(np.abs(blocks - level[:, None]), axis=1)
    # The widest of the last four blocks, since one block's spread is itself noisy.
    padded = np.concatenate([np.zeros(3), spread])
    spread = np.max([padded[shift : shift + len(level)] for shift in range(4)], axis=0)
    judged_by = np.arange(len(values) - _BLOCK) // _BLOCK
    rise = values[_BLOCK:] - level[judged_by]
    flags = rise > np.maximum(_DEVIATIONS * spread, _RISE * np.abs(level))[judged_by]
    # A loss that has fallen to almost nothing swings by multiples, harmlessly.
    flags &= rise > 0.02 * abs(level[0])
    for stretch in stretches(flags, 1, bridge=_BLOCK):
        before, peak = float(level[judged_by[stretch.start]]), float(values[_BLOCK:][stretch].max())
        first, last = steps[_BLOCK:][[stretch.start, stretch.stop - 1]]
        yield (
            peak,
            Finding(
                "loss_spike",
                "warning",
                f"{name} jumped from about {before:.4g} to {peak:.4g} at step {first:.0f}.",
                "Look at the batches and the gradient norm there. If it does not recover, "
                "resume from before it.",
                SpikeEvidence(series=name, before=before, peak=peak),
                traits=Traits(subject=name),
                step=int(first),
                last_step=int(last),
                seconds_lost=_time_of(data, first, last),
            ),
        )
