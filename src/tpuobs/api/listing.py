"""`tpuobs.runs` and `tpuobs.table`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from tpuobs.model.errors import MissingExtraError
from tpuobs.reading.filters import RunFilter, Since
from tpuobs.reading.listing import RunSummary, StoredRun, summarise
from tpuobs.store import open_store
from tpuobs.store.base import Store

if TYPE_CHECKING:
    import pandas

_NON_FINITE = ("NaN", "Infinity", "-Infinity")  # as JSON holds them
_HEADLINE = (*(field.name for field in fields(RunSummary)), "goodput")


def runs(
    store: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    group: str | None = None,
    status: str | Iterable[str] | None = None,
    since: Since | None = None,
) -> list[RunSummary]:
    """Lists the runs in a store, newest first. It reads no journal, so it is quick.

        for run in tpuobs.runs("gs://bucket/runs", group="sweep-*", since="7d"):
            print(run.id, run.status, run.loss)

    Args:
        store: A folder or a `gs://` address. By default TPUOBS_STORE, or else the local folder.
        name, group: Exact text, or a pattern with `*` and `?`.
        status: One or several, such as `"failed"` or `["failed", "lost"]`.
        since: Keeps the runs that were last active at or after this. It is an age (`"2h"`, a
            `timedelta`), a date (`"2026-12-01"`, a `datetime`) or a Unix time.

    Raises:
        ValueError: A filter cannot be used.
        TpuobsError: The store cannot be read.
    """
    wanted = RunFilter(name, group, status, since)
    return [run.public() for run in summarise(open_store(store).cards()) if wanted(run)]


def table(
    store: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    group: str | None = None,
    status: str | Iterable[str] | None = None,
    since: Since | None = None,
) -> pandas.DataFrame:
    """A DataFrame with a row for each run, newest first. It takes the arguments of `runs`.

        sweep = tpuobs.table("gs://bucket/runs", group="sweep-1")
        sweep.plot.scatter("config.lr", "eval/loss")

    The columns are the fields of `RunSummary`, `goodput`, each config key as `config.<key>`, and
    the last value of each logged series under its name. A series whose name is already a column,
    such as `mfu`, is `last.<name>`. Damage in a run is reported as a warning.

    Raises:
        ImportError: pandas is not installed. It comes with the `parquet` extra.
    """
    wanted = RunFilter(name, group, status, since)
    try:
        import pandas
    except ImportError:
        raise MissingExtraError("table()", "parquet") from None
    opened = open_store(store)
    rows = [_row(opened, run) for run in summarise(opened.cards()) if wanted(run)]
    return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=_HEADLINE)


def _row(store: Store, run: StoredRun) -> dict[str, Any]:
    # These load NumPy, which `runs` does not need.
    from tpuobs.diagnosis.comparison import flattened
    from tpuobs.diagnosis.ledger import ledger
    from tpuobs.model.records import Column, as_labels
    from tpuobs.reading import overview
    from tpuobs.reading.history import History

    history = History(store, run)
    row = asdict(run.public()) | overview.headline_figures(history)
    row["goodput"] = ledger(history).goodput
    for key, value in flattened(history.latest("config")):
        row[f"config.{key}"] = float(value) if value in _NON_FINITE else value
    for metric in overview.metrics(history):
        column = str(Column(metric["name"], as_labels(metric["labels"])))
        if not column == run.loss_name == "loss":  # which is there already
            row[f"last.{column}" if column in row else column] = metric["last"]
    for problem in history.problems:
        warnings.warn(f"tpuobs: {run.id}: {problem}", stacklevel=4)
    return row
