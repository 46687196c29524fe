"""Times a stored run again from its stamps, when the timing rules have been mended since."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tpuobs import timing
from tpuobs.model import pace, stamps
from tpuobs.model.records import Card, Columns, Table
from tpuobs.timing.rates import Row
from tpuobs.timing.timeline import Timeline


class Replayed(NamedTuple):
    tables: list[Table]  # the `perf/` series of steps and time
    totals: pace.Totals
    untimed: dict[str, int]


def is_outdated(card: Card) -> bool:
    """Whether its rows come from older rules, and all its stamps were kept."""
    lost_stamps = "journal_cap" in card.dropped or "disk_error" in card.dropped
    return 0 < card.timing_rules < timing.RULES_VERSION and not lost_stamps


def replay(stored: Iterable[stamps.Stamp]) -> Replayed:
    """Raises ValueError if the stamps do not begin at the run's start."""
    remaining, rows = iter(stored), list[Row]()
    start = next(remaining, None)
    if not isinstance(start, stamps.Start):
        raise ValueError("the first stamps are missing")
    timeline = Timeline(start, rows.append)
    for stamp in remaining:
        timeline.take(stamp)
    tables: dict[Columns, Table] = {}
    for columns, cells in map(timeline.cells, rows):
        tables.setdefault(columns, Table(columns)).cells.fromlist(cells)
    untimed = Counter(row.untimed for row in rows if row.untimed)
    return Replayed(list(tables.values()), timeline.rates.totals, dict(untimed))
