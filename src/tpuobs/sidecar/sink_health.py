"""Shares each sidecar's lag and error counts with the one that serves /metrics."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tpuobs.journal import locks
from tpuobs.model import catalogue, layout
from tpuobs.model.catalogue import Sample

_FOLDER = f"{layout.PRIVATE}/sink-health"


class Health(NamedTuple):
    sink: str
    behind_since: float | None  # by the monotonic clock, which a host's processes share
    errors: int
    rejected: int
    skipped: int


class Publisher:
    """Keeps this sidecar's health in a file of its own, from the main thread.

    It holds a lock beside the file, so that readers can tell a dead sidecar's file and remove it.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / _FOLDER / f"{os.urandom(6).hex()}.json"
        self._lock = locks.Lock(self._file.with_suffix(".lock"))
        self._published: list[Health] = []

    def publish(self, health: list[Health]) -> None:
        if health != self._published:
            with contextlib.suppress(OSError):
                self._lock.acquire()
                layout.replace_file(self._file, json.dumps(health).encode())
                self._published = health

    def close(self) -> None:
        _remove(self._file)
        self._lock.release()


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
        file.with_suffix(".lock").unlink()


def _published(folder: Path) -> list[Any]:
    found = []
    for file in (folder / _FOLDER).glob("*.json"):
        if locks.is_locked(file.with_suffix(".lock")):
            with contextlib.suppress(OSError, ValueError):
                found += json.loads(file.read_bytes())
        else:
            _remove(file)
    return found


def samples(folder: Path) -> list[Sample]:
    lags: dict[str, float] = {}
    errors: Counter[str] = Counter()
    rejected: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    for health in (Health(*row) for row in _published(folder)):
        lag = time.monotonic() - health.behind_since if health.behind_since else 0.0
        lags[health.sink] = max(lag, lags.get(health.sink, 0.0))
        errors[health.sink] += health.errors
        rejected[health.sink] += health.rejected
        skipped[health.sink] += health.skipped
    return [
        Sample(metric, (sink,), value)
        for sink, lag in lags.items()
        for metric, value in (
            (catalogue.SINK_LAG, lag),
            (catalogue.SINK_ERRORS, errors[sink]),
            (catalogue.SINK_REJECTED, rejected[sink]),
            (catalogue.SINK_SKIPPED, skipped[sink]),
        )
    ]
