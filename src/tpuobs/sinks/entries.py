"""Turns a batch into structured log entries, for Cloud Logging and for stdout.

Rank 0 gives an entry a step. Other ranks give their events and a summary a minute, since their
model metrics are the same and a large slice would pay for each copy.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpuobs.journal.follower import Batch, Cursor
from tpuobs.model import catalogue as c
from tpuobs.model import pace
from tpuobs.model.formatting import encodable, json_number
from tpuobs.model.records import Card, Column, Columns, Note

SUMMARY_SECONDS = 60.0

# Cloud Logging takes about 256 KiB an entry, by a measure that it does not publish exactly.
_LARGEST_PAYLOAD = 200_000
_BYTES_PER_FIELD = 24
_SEVERITIES = {"info": "INFO", "warning": "WARNING", "error": "ERROR", "critical": "CRITICAL"}
_SUMMARISED_READINGS = (c.DUTY_CYCLE, c.TENSORCORE, c.HBM_USED, c.THROTTLE, c.HOST_CPU)
_SUMMARISED = {metric.journal for metric in (*_SUMMARISED_READINGS, c.HOST_MEMORY_USED)}
_SUMMARISED |= {c.STEP_TIME, c.DATA_WAIT, c.HOST_GAP, c.TOKEN_RATE, c.MFU, c.MEMORY_USED}


class Entry(NamedTuple):
    time: float
    insert_id: str  # from its place in the journal, so the same each time it is sent
    severity: str
    payload: dict[str, Any]


@dataclass
class _Group:
    """The rows that make one entry."""

    time: float
    place: str
    step: float
    values: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)


def is_detailed(card: Card, all_ranks: bool) -> bool:
    return card.role == "trainer" and (all_ranks or card.rank == 0)


def whole_steps(card: Card, batch: Batch) -> Cursor:
    """A cursor short of the newest step, whose arrays and timing may be still to come."""
    patience = min(max(5.0, 40 * card.latest.get(c.STEP_TIME, 0.0)), 300.0)
    newest, horizon = card.last_step or 0, time.time() - patience
    rows = dict(batch.end.rows)
    for table_id, table in batch.tables.items():
        steps, times = table.cells[:: table.width], table.cells[1 :: table.width]
        held = 0
        while held < len(table) and steps[-1 - held] >= newest and times[-1 - held] > horizon:
            held += 1
        rows[table_id] -= held
    return Cursor(batch.end.segment, {table: n for table, n in rows.items() if n}, batch.end.notes)


def entries(card: Card, batch: Batch, all_ranks: bool) -> Iterator[Entry]:
    prefix, detailed = f"{card.writer}-{batch.start.segment}", is_detailed(card, all_ranks)
    origin = {"run": card.run, "rank": card.rank, "host": card.host}
    for position, note in enumerate(batch.notes, batch.start.notes):
        if payload := _note_payload(note, detailed):
            severity = _SEVERITIES.get(note.get("severity", "info"), "DEFAULT")
            yield Entry(
                note["time"], f"{prefix}-n{position}", severity, _shortened(origin | payload)
            )
    for kind, group in _groups(batch, detailed):
        step = None if math.isnan(group.step) else int(group.step)
        lead = "step" if kind == "step" else "summary to step"
        message = kind if step is None else f"{lead} {step}"
        for part, values in enumerate(_within_limit(group.values)):
            metrics = {name: json_number(value) for name, value in values.items()}
            payload = {"kind": kind, "message": message, "step": step, "metrics": metrics}
            yield Entry(group.time, f"{prefix}-{group.place}-{part}", "INFO", origin | payload)


def _is_per_step(column: Column) -> bool:
    return not c.is_reading(column.name) and column.name not in c.LEDGER


def _minutes(batch: Batch) -> Callable[[float], float]:
    """Splits a batch into spans of about a minute. It would lie across two of the clock's."""
    times = [
        table.cells[1 :: table.width]
        for table in batch.tables.values()
        if len(table) and any(column.name in _SUMMARISED for column in table.columns)
    ]
    first = min(map(min, times), default=0.0)
    span = max(map(max, times), default=0.0) - first + 1
    length = span / max(1, round(span / SUMMARY_SECONDS))
    return lambda moment: (moment - first) // length


def _groups(batch: Batch, detailed: bool) -> Iterator[tuple[str, _Group]]:
    steps: dict[float, _Group] = {}
    redone: list[_Group] = []
    minutes: dict[float, _Group] = {}
    minute_of = _minutes(batch)
    for table_id, table in sorted(batch.tables.items()):
        own = [(at, encodable(str(column)), column) for at, column in enumerate(table.columns, 2)]
        each = [(at, name) for at, name, column in own if detailed and _is_per_step(column)]
        averaged = [(at, name) for at, name, column in own if column.name in _SUMMARISED]
        if each:
            averaged = []
        elif not averaged:
            continue
        first = batch.start.rows.get(table_id, 0)
        for position, row in enumerate(table.rows(), first):
            if each:
                groups, key = steps, row[0]
            else:
                groups, key = minutes, minute_of(row[1])
            group = groups.get(key)
            if group and each and any(name in group.values for _, name in each):
                redone.append(group)  # logged twice for one step; both values are sent
                group = None
            if group is None:
                group = groups[key] = _Group(row[1], f"t{table_id}r{position}", row[0])
            for at, name in each:
                group.values[name] = row[at]
            for at, name in averaged:
                group.step, weight = row[0], _weight(name, table.columns, row)
                total = group.weights[name] = group.weights.get(name, 0.0) + weight
                mean = group.values.get(name, 0.0)
                group.values[name] = mean + (row[at] - mean) * weight / total
    yield from (("step", group) for group in (*redone, *steps.values()))
    yield from (("summary", group) for group in minutes.values())


def _weight(name: str, columns: Columns, row: tuple[float, ...]) -> float:
    """Readings count alike. Step time and MFU are totals over time, as they are for a run."""
    if name not in pace.FIGURES or not {Column(c.STEPS), Column(c.STEP_TIME)} <= set(columns):
        return 1.0
    steps, step_time = (row[2 + columns.index(Column(own))] for own in (c.STEPS, c.STEP_TIME))
    return pace.weight(name, steps, steps * step_time) or 1.0


def _within_limit(values: dict[str, float]) -> Iterator[dict[str, float]]:
    """A step with thousands of series becomes several entries."""
    if len(values) < 8:
        yield values
        return
    part: dict[str, float] = {}
    size = 0
    for name, value in values.items():
        size += len(json.dumps(name)) + _BYTES_PER_FIELD
        if size > _LARGEST_PAYLOAD:
            yield part
            part, size = {}, len(json.dumps(name)) + _BYTES_PER_FIELD
        part[name] = value
    yield part


def _note_payload(note: Note, detailed: bool) -> dict[str, Any] | None:
    if note["kind"] == "event" and (
        detailed or note["severity"] != "info" or note["source"] == "user"
    ):
        detail = note["fields"].get("message")
        message = f"{note['name']}: {detail}"[:1000] if detail else note["name"]
        payload = {"kind": "event", "event": note["name"], "step": note["step"], "message": message}
        return payload | {"fields": note["fields"]}
    if note["kind"] in ("config", "environment", "capture") and detailed:
        return {"kind": note["kind"], "message": note["kind"], "fields": note["values"]}
    return None


def _sendable(value: Any) -> Any:
    """Cloud Logging holds every number as a double, and takes only well-formed UTF-8."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, dict):
        return {encodable(key): _sendable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_sendable(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) > 2**53 else value


def _shortened(payload: dict[str, Any]) -> dict[str, Any]:
    payload = dict(_sendable(payload))
    text = json.dumps(payload["fields"])
    # As a protobuf, each item takes more room than it does as JSON.
    if len(text) + _BYTES_PER_FIELD * text.count(",") // 2 <= _LARGEST_PAYLOAD:
        return payload
    return payload | {"fields": {"json": text[: _LARGEST_PAYLOAD // 2]}, "truncated": True}
