"""What a finding is, and what a family of findings is given to look at."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpuobs.diagnosis.ledger import AttemptLedger
from tpuobs.model.records import Card
from tpuobs.reading.history import History
from tpuobs.reading.journals import Floats, Journal

SEVERITIES = ("info", "warning", "critical")


@dataclass
class Finding:
    """`rank` and `host` are None where the evidence names nobody."""

    kind: str
    severity: str
    message: str
    advice: str
    evidence: dict[str, Any]
    rank: int | None = None
    host: str | None = None
    step: int | None = None
    last_step: int | None = None
    seconds_lost: float | None = None  # an estimate; None where there is no way to make one
    attempt: int = 0

    def on(self, card: Card | None) -> Finding:
        if card:
            self.rank, self.host = card.rank, card.host
        return self

    def overlaps(self, other: Finding) -> bool:
        if self.step is None or other.step is None:
            return True
        own_last, other_last = self.last_step or self.step, other.last_step or other.step
        return self.step <= other_last and other.step <= own_last


@dataclass
class AttemptData:
    """One attempt."""

    history: History
    ledger: AttemptLedger
    trainers: list[Journal] = field(init=False)
    sidecars: list[Journal] = field(init=False)

    def __post_init__(self) -> None:
        self.attempt = self.ledger.aligned.attempt
        self.is_latest = self.attempt.number == len(self.history.attempts)
        self.trainers = [timing.journal for timing in self.ledger.aligned.ranks]
        self.sidecars = self.history.journals(attempt=self.attempt.number, role="sidecar")

    @property
    def severity_of_an_ending(self) -> str:
        """What a later attempt has recovered from is no longer urgent."""
        return "critical" if self.is_latest else "warning"

    @property
    def cost_of_the_ending(self) -> float:
        return sum(self.ledger.seconds.get(name, 0.0) for name in ("down", "redone"))

    def is_captured(self, steps: Floats) -> NDArray[np.bool_]:
        """Profiling slows one rank, and through collectives every other."""
        captured = np.zeros(len(steps), dtype=bool)
        reports = (
            note["values"] for journal in self.trainers for note in journal.notes_of("capture")
        )
        for first, last in {
            (r["first_step"], r["last_step"]) for r in reports if r["state"] != "missed"
        }:
            if last is not None:
                captured |= (steps >= (first or 0)) & (steps <= last + 1)
        return captured


def who(card: Card) -> str:
    return f"rank {card.rank} ({card.host})"


def whole(step: float) -> int | None:
    return None if np.isnan(step) else int(step)


def stretches(flags: NDArray[np.bool_], least: int, bridge: int = 0) -> Iterator[slice]:
    """Stretches with at least `least` flags, and no gap within them longer than `bridge`."""
    flagged = np.flatnonzero(flags)
    for group in np.split(flagged, np.flatnonzero(np.diff(flagged) > bridge + 1) + 1):
        if len(group) >= max(least, 1):
            yield slice(int(group[0]), int(group[-1]) + 1)


_SUBJECTS = ("chip", "link", "function", "series", "method", "failure")


def keyed(findings: list[Finding]) -> Iterator[tuple[str, Finding]]:
    """Keys that stay the same while a finding's figures grow."""
    seen: Counter[str] = Counter()
    for finding in sorted(findings, key=lambda finding: finding.step or 0):
        subject = [
            finding.evidence.get(name) for name in _SUBJECTS if finding.kind != "hbm_pressure"
        ]
        # A hang is one hang, even when its culprit becomes clear only later.
        rank = None if finding.kind in ("hang", "lost_host", "hbm_pressure") else finding.rank
        key = json.dumps([finding.kind, finding.attempt, rank, subject])
        seen[key] += 1
        yield f"{key}{seen[key]}", finding
