"""`tpuobs.load`, and the run that it returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tpuobs.diagnosis.doctor import Diagnosis, diagnose
from tpuobs.reading import export
from tpuobs.reading.history import History, Series, open_history

if TYPE_CHECKING:
    import pandas


class LoadedRun:
    """A run as it was when it was loaded. Damage in what is read is reported as a warning."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._reported: set[str] = set()
        self.id = history.summary.id
        self.name = history.summary.name
        self.status = history.summary.status

    @property
    def config(self) -> dict[str, Any]:
        return self._history.latest("config")

    @property
    def events(self) -> list[dict[str, Any]]:
        """Each has name, time, step, severity, source, fields, attempt, rank and host."""
        events = self._history.events
        self._report_problems()
        return events

    def series(
        self,
        name: str,
        *,
        rank: int | None = None,
        attempt: int | None = None,
        labels: Mapping[str, object] | None = None,
    ) -> Series:
        """By default from the lowest rank that has the name, with each step's latest value."""
        series = self._history.series(name, rank, attempt, labels)
        self._report_problems()
        return series

    def diagnose(self) -> Diagnosis:
        """What `tpuobs doctor` reports: `goodput`, `seconds` by category, and `findings`."""
        diagnosis = diagnose(self._history)
        self._report_problems()
        return diagnosis

    def to_pandas(self, *, all_attempts: bool = False) -> pandas.DataFrame:
        """A row a value, with the columns of `tpuobs dump`."""
        frame = export.to_pandas(self._history, all_attempts)
        self._report_problems()
        return frame

    def _report_problems(self) -> None:
        for problem in self._history.problems:
            if problem not in self._reported:
                self._reported.add(problem)
                warnings.warn(f"tpuobs: {problem}", stacklevel=3)

    def __repr__(self) -> str:
        return f"<tpuobs run {self.id}, {self.status}>"


def load(id: str, store: str | os.PathLike[str] | None = None) -> LoadedRun:
    """Opens a run by its id, its name (the newest of that name) or `latest`."""
    return LoadedRun(open_history(id, store))
