"""Writes logged values as rows, within the limits on names and series."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tpuobs.journal.writer import JournalWriter
from tpuobs.model import catalogue, limits
from tpuobs.model.records import Column, Columns, Labels
from tpuobs.model.settings import Settings
from tpuobs.model.spelling import json_number
from tpuobs.recording import values
from tpuobs.recording.faults import Faults
from tpuobs.recording.performance import Performance
from tpuobs.recording.values import Key, Pending

_MOST_CACHED_KEYS = 200_000


class _Plan(NamedTuple):
    """What to do with a call that has these keys."""

    columns: Columns
    kept: list[int] | None  # positions, if any key is refused
    refused: list[tuple[str, str, str]]  # reason, message and key
    amounts: list[tuple[str, int]]
    loss: int | None


class Unread(NamedTuple):
    pending: Pending
    step: Any  # a number, or a device array that will hold one
    labels: Labels
    cost: int
    # Plain numbers wait with the arrays only while their step is not known.
    keys: Sequence[Key] = ()
    numbers: Sequence[float] = ()


class Scribe:
    def __init__(
        self, settings: Settings, journal: JournalWriter, faults: Faults, performance: Performance
    ) -> None:
        self.latest_loss: float | None = None
        self.non_finite_losses = 0
        self._last_array_step = -1
        self._settings = settings
        self._journal = journal
        self._faults = faults
        self._performance = performance
        self._series: set[Column] = set()
        self._plans: dict[tuple[tuple[Any, ...], Labels], _Plan] = {}
        self._cached_keys = 0
        self._cells: dict[int, Any] = {}

    def forget_buffers(self) -> None:
        """Call whenever the journal has been flushed."""
        self._cells.clear()
        if self._cached_keys > _MOST_CACHED_KEYS or self._settings.loss not in (
            None,
            self._journal.card.loss,
        ):
            self._plans.clear()
            self._cached_keys = 0
        if self.latest_loss is not None:
            self._journal.card.latest["loss"] = json_number(self.latest_loss)

    def write(
        self, keys: tuple[Any, ...], numbers: Sequence[float], labels: Labels, step: int, at: float
    ) -> bool:
        """True if the loss is among them."""
        plan = self._plans.get((keys, labels))
        if plan is None:
            plan = self._plans[keys, labels] = self._plan(keys, labels)
            self._cached_keys += len(keys)
        columns, kept, refused, amounts, loss = plan
        if kept is not None:
            for reason, message, key in refused:
                self._faults.drop(reason, message, key=key)
            numbers = [numbers[position] for position in kept]
            if not numbers:
                return False
        cells = self._cells.get(id(plan))
        if cells is None:
            cells = self._cells[id(plan)] = self._journal.cells(columns)
        try:
            cells.fromlist([step, at, *numbers])
        except OverflowError:
            numbers = [values.as_float(number) for number in numbers]
            cells.fromlist([step, at, *numbers])
        for name, position in amounts:
            self._performance.note_amount(name, step, numbers[position])
        if loss is not None:
            self.latest_loss = latest = float(numbers[loss])
            if latest - latest:  # NaN, for NaN and the infinities alike
                self.non_finite_losses += 1
        return loss is not None

    def write_arrays(self, batch: list[Unread], wall_offset: float) -> list[int]:
        """Reads ready arrays in one transfer. Returns the step of each call."""
        arrays = [array for unread in batch for array in unread.pending.arrays]
        try:
            fetched = iter(sys.modules["jax"].device_get(arrays))
        except Exception:
            fetched = iter([self._fetch(array) for array in arrays])
        steps = []
        for unread in batch:
            pending, step = unread.pending, unread.step
            keys, numbers = list(unread.keys), list(unread.numbers)
            for key in pending.keys:
                value = next(fetched)
                if isinstance(value, str):
                    values.refuse(self._faults, key, value)
                    continue
                keys += [key] if value.size == 1 else values.element_keys(key, value.size)
                numbers += value.ravel().tolist()
            # Arrays that failed become ready too, but no step completed.
            pending.timed &= len(keys) > len(unread.keys) or not pending.keys
            if not isinstance(step, int):
                step = self._step_from(next(fetched))
            if keys:
                at = (pending.ready_at or pending.logged_at) + wall_offset
                self.write(tuple(keys), numbers, unread.labels, step, at)
            steps.append(step)
        return steps

    @staticmethod
    def _fetch(array: Any) -> Any:
        try:
            return sys.modules["jax"].device_get(array)
        except Exception as error:
            return values.why_unreadable(array, error)

    def _step_from(self, value: Any) -> int:
        if isinstance(value, str):
            message = (
                f"a step given to log() {value}, or pass a Python int. Steps are being counted."
            )
            self._faults.warn("unread_step", message)
        self._last_array_step = (
            self._last_array_step + 1 if isinstance(value, str) else int(value.item())
        )
        return self._last_array_step

    def _plan(self, keys: tuple[Any, ...], labels: Labels) -> _Plan:
        positions: dict[Column, int] = {}
        refused = []
        for position, key in enumerate(keys):
            column = self._column(key, labels)
            if not 0 < len(column.name) <= limits.NAME_CHARACTERS:
                why = f"a name has 1 to {limits.NAME_CHARACTERS} characters"
                start = column.name[:40]
                shown = f"{start!r}..." if start else "an empty name"
                refused.append(("bad_name", f"{shown} was not logged: {why}.", start))
            elif column in self._series or len(self._series) < limits.SERIES_PER_RUN:
                self._series.add(column)
                positions[column] = position
            else:
                message = (
                    f"a run holds {limits.SERIES_PER_RUN:,} series, so {column.name!r} and later "
                    "new ones are not logged. Keep steps and ids out of names and labels."
                )
                refused.append(("series_limit", message, ""))
        columns = tuple(positions)
        plain = {column.name: at for at, column in enumerate(columns) if not column.labels}
        amounts = [(name, plain[name]) for name in self._performance.amounts if name in plain]
        kept = None if len(columns) == len(keys) else list(positions.values())
        return _Plan(columns, kept, refused, amounts, self._find_loss(plain))

    def _column(self, key: Any, labels: Labels) -> Column:
        name, own_labels = key if isinstance(key, Column) else (values.name_of(key), ())
        if name in catalogue.BY_JOURNAL_NAME:
            message = f"{name!r} is one of tpuobs's own series, so yours is kept as 'user/{name}'."
            self._faults.warn(("reserved", name), message)
            name = f"user/{name}"
        return Column(name, tuple(sorted(dict((*labels, *own_labels)).items())))

    def _find_loss(self, plain: dict[str, int]) -> int | None:
        card = self._journal.card
        name = self._settings.loss or ("loss" if "loss" in plain else card.loss)
        name = name or next((name for name in plain if name.endswith("/loss")), None)
        if name is None or name not in plain:
            return None
        if name != card.loss:
            card.loss = name
            self._plans.clear()
            self._cells.clear()
        return plain[name]
