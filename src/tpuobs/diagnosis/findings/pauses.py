"""Steps that are held up by compiling again, or by a checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from tpuobs.diagnosis.findings.base import AttemptData, Finding, Traits
from tpuobs.model import formatting, rules
from tpuobs.model.records import Card
from tpuobs.reading.journals import Journal

# Shares of the time spent stepping.
_COSTLY_SAVES, _COSTLY_ODD_SAVE = 0.05, 0.01
_LEAST_SAVE_STEPS, _LEAST_SAVE_SECONDS = 5, 0.25


class RecompilationEvidence(TypedDict):
    function: str
    compilations: int
    steps: list[int]


class SaveEvidence(TypedDict):
    stalls: int
    longest: float
    share: float


def find(data: AttemptData) -> Iterator[Finding]:
    stepping = float(data.ledger.aligned.reference.seconds[1:].sum())
    yield from _recompilations(data, stepping)
    yield from _slow_saves(data, stepping)


def _repeats(journal: Journal) -> dict[str, list[rules.Compilation]]:
    first_steps: dict[str, int] = {}
    repeats = defaultdict(list)
    for note in journal.events("compile"):
        function, step = (
            note["fields"]["function"],
            max(journal.card.first_step or 0, note["step"] or 0),
        )
        if rules.is_recompilation(step, first_steps.setdefault(function, step)):
            repeats[function].append(rules.Compilation(function, step, note["fields"]["seconds"]))
    return repeats


def _cost(repeats: list[rules.Compilation]) -> float:
    return sum(repeat.seconds for repeat in repeats)


def _recompilations(data: AttemptData, stepping: float) -> Iterator[Finding]:
    by_function: dict[str, list[tuple[Card, list[rules.Compilation]]]] = defaultdict(list)
    for journal in data.trainers:
        for function, repeats in _repeats(journal).items():
            by_function[function].append((journal.card, repeats))
    worst_ranks = [max(ranks, key=lambda rank: _cost(rank[1])) for ranks in by_function.values()]
    reported: list[tuple[set[int], Finding]] = []
    for card, repeats in sorted(worst_ranks, key=lambda rank: -_cost(rank[1])):
        steps = {repeat.step for repeat in repeats}
        # One new shape recompiles every small function that sees it too.
        same = [found for theirs, found in reported if len(steps & theirs) > len(steps) / 2]
        if same:
            same[0].seconds_lost = (same[0].seconds_lost or 0) + _cost(repeats)
        elif rules.keeps_recompiling(repeats, stepping):
            is_one_rank = len(by_function[repeats[0].function]) == 1
            reported.append((steps, _recompilation(repeats).on(card if is_one_rank else None)))
    return (finding for _, finding in reported)


def _recompilation(repeats: list[rules.Compilation]) -> Finding:
    function, seconds = repeats[0].function, _cost(repeats)
    steps, times = sorted({r.step for r in repeats}), formatting.plural(len(repeats), "more time")
    return Finding(
        "recompilation",
        "warning",
        f"{function} was compiled {times}, which took {formatting.duration(seconds)}.",
        "Pad inputs to fixed shapes, and keep static arguments constant. "
        "JAX_EXPLAIN_CACHE_MISSES=1 says what changed.",
        RecompilationEvidence(function=function, compilations=len(repeats), steps=steps[:20]),
        step=steps[0],
        last_step=steps[-1],
        seconds_lost=seconds,
        traits=Traits(subject=function),
    )


def _slow_saves(data: AttemptData, stepping: float) -> Iterator[Finding]:
    aligned = data.ledger.aligned
    reference = aligned.reference
    # A save after the last step holds nothing up.
    stalls = data.ledger.row("checkpoint") * (reference.steps > 0)
    long = stalls > max(_LEAST_SAVE_STEPS * reference.usual_step, _LEAST_SAVE_SECONDS)
    if not long.any():
        return
    worst, lost, saves = int(stalls.argmax()), float(stalls[long].sum()), stalls[stalls > 0]
    is_odd = len(saves) >= 4 and stalls[worst] > 5 * np.median(saves)
    if lost < (_COSTLY_ODD_SAVE if is_odd else _COSTLY_SAVES) * stepping:
        return
    by_rank = [
        aligned.on_reference_rows(timing, timing.phase("checkpoint"))[worst]
        for timing in aligned.ranks
    ]
    # Orbax times only its primary host, which is no evidence against that host.
    all_timed = all("checkpoint" in timing.phases for timing in aligned.ranks) or not any(
        True for journal in data.trainers for _ in journal.events("checkpoint")
    )
    stands_out = len(by_rank) == 1 or (all_timed and sorted(by_rank)[-2] < 0.5 * max(by_rank))
    count, longest = (
        formatting.plural(int(long.sum()), "checkpoint"),
        formatting.duration(stalls[worst]),
    )
    yield Finding(
        "checkpoint_stall",
        "warning",
        f"{count} held training up for {formatting.duration(lost)}; the longest took {longest}.",
        "Save asynchronously, less often, and to a bucket in the slice's region.",
        SaveEvidence(
            stalls=int(long.sum()), longest=float(stalls[worst]), share=lost / max(stepping, lost)
        ),
        step=int(reference.step[worst] - reference.steps[worst]),
        seconds_lost=lost,
    ).on(aligned.ranks[int(np.argmax(by_rank))].journal.card if stands_out else None)
