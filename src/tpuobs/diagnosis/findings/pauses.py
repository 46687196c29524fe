"""Steps that are held up by compiling again, or by a checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tpuobs.diagnosis.findings.base import AttemptData, Finding
from tpuobs.model import formatting, thresholds
from tpuobs.model.records import Note
from tpuobs.reading.journals import Journal

# Shares of the time spent stepping.
_COSTLY_COMPILATION, _COSTLY_SAVES, _COSTLY_ODD_SAVE = 0.02, 0.05, 0.01
_LEAST_SAVE_STEPS, _LEAST_SAVE_SECONDS = 5, 0.25


def find(data: AttemptData) -> Iterator[Finding]:
    stepping = float(data.ledger.aligned.reference.seconds[1:].sum())
    yield from _recompilations(data, stepping)
    yield from _slow_saves(data, stepping)


def _repeats(journal: Journal) -> dict[str, list[Note]]:
    """A second compilation at the very next step, once shardings have settled, is usual."""
    first_steps: dict[str, int] = {}
    repeats = defaultdict(list)
    for note in journal.events("compile"):
        step = max(journal.card.first_step or 0, note["step"] or 0)
        if step > first_steps.setdefault(note["fields"]["function"], step) + 1:
            repeats[note["fields"]["function"]].append(note)
    return repeats


def _cost(notes: list[Note]) -> float:
    return float(sum(note["fields"]["seconds"] for note in notes))


def _recompilations(data: AttemptData, stepping: float) -> Iterator[Finding]:
    by_function = defaultdict(list)
    for journal in data.trainers:
        for function, notes in _repeats(journal).items():
            by_function[function].append((_cost(notes), journal.card, notes))
    reported: list[tuple[set[int], Finding]] = []
    for function, ranks in sorted(
        by_function.items(), key=lambda item: -max(r[0] for r in item[1])
    ):
        seconds, card, notes = max(ranks, key=lambda rank: rank[0])
        steps = {note["step"] for note in notes}
        # One new shape recompiles every small function that sees it too.
        if same := next(
            (found for theirs, found in reported if len(steps & theirs) > len(steps) / 2), None
        ):
            same.seconds_lost = (same.seconds_lost or 0) + seconds
        elif (
            len(steps) >= thresholds.RECOMPILATIONS and seconds > 1e-3 * stepping
        ) or seconds > max(1.0, _COSTLY_COMPILATION * stepping):
            times = formatting.plural(len(notes), "more time")
            finding = Finding(
                "recompilation",
                "warning",
                f"{function} was compiled {times}, which took {formatting.duration(seconds)}.",
                "Pad inputs to fixed shapes, and keep static arguments constant. "
                "JAX_EXPLAIN_CACHE_MISSES=1 says what changed.",
                {"function": function, "compilations": len(notes), "steps": sorted(steps)[:20]},
                step=min(steps),
                last_step=max(steps),
                seconds_lost=seconds,
            )
            reported.append((steps, finding.on(card if len(ranks) == 1 else None)))
    return (finding for _, finding in reported)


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
        {
            "stalls": int(long.sum()),
            "longest": float(stalls[worst]),
            "share": lost / max(stepping, lost),
        },
        step=int(reference.step[worst] - reference.steps[worst]),
        seconds_lost=lost,
    ).on(aligned.ranks[int(np.argmax(by_rank))].journal.card if stands_out else None)
