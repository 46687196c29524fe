"""Counts observed calls in each process, and gathers the counts into the job's run.

Each process keeps its running totals under one key of Ray's key-value store. A process that has
a run open as rank 0 reads them all. So an actor needs no run, and a call costs no message.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import threading
import time
import weakref
from collections import Counter, defaultdict
from typing import Any

from tpuobs.model import catalogue as c
from tpuobs.model.catalogue import Metric
from tpuobs.model.records import Column
from tpuobs.recording import session as sessions
from tpuobs.recording.emitter import Emitter

_PUBLISH_SECONDS = 0.5
_NAMESPACE = "tpuobs"
CALLS, QUEUED, RUNNING, ARGUMENTS, BLOCKED, CONCURRENCY = range(6)


def _key_prefix() -> str | None:
    ray = sys.modules.get("ray")
    if ray is None or not getattr(ray, "is_initialized", bool)():
        return None
    return f"calls/{ray.get_runtime_context().get_job_id()}/"


class CallStats:
    """This process's totals. Calls add to them on any thread, and a thread of its own publishes."""

    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * 6)
        self.first_start: float | None = None
        self._lock = threading.Lock()
        self._actor: str | None = None
        self._running: Counter[str] = Counter()
        self._active = 0
        self._busy = self._busy_since = 0.0
        self._changed = False
        self._id = os.urandom(6).hex()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self, method: str, actor: str | None, queued: float, size: int) -> float:
        with self._lock:
            now, totals = time.perf_counter(), self.totals[method]
            running = self._running[method] = self._running[method] + 1
            totals[QUEUED] += queued
            totals[ARGUMENTS] += size
            if running > totals[CONCURRENCY]:
                totals[CONCURRENCY] = running
            if not self._active:
                self._busy_since, self._actor = now, actor
            self._active += 1
            self._note_change()
        return now

    def end(self, method: str, began: float) -> None:
        with self._lock:
            now, totals = time.perf_counter(), self.totals[method]
            totals[CALLS] += 1
            totals[RUNNING] += now - began
            self._running[method] -= 1
            self._active -= 1
            self._busy += 0.0 if self._active else now - self._busy_since
            self._changed = True

    def blocked(self, method: str, seconds: float) -> None:
        with self._lock:
            self.totals[method][BLOCKED] += seconds
            self._note_change()

    def _note_change(self) -> None:
        self._changed = True
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="tpuobs-calls", daemon=True)
            self._thread.start()
            atexit.register(self._stop)

    def _run(self) -> None:
        while not self._stopped.wait(_PUBLISH_SECONDS):
            self.publish()

    def _stop(self) -> None:
        self._stopped.set()
        self.publish()

    def publish(self) -> None:
        with self._lock:
            if not (self._changed or self._active):
                return
            now, self._changed = time.perf_counter(), False
            busy = self._busy + (now - self._busy_since if self._active else 0.0)
            state = {"methods": self.totals, "actor": self._actor, "busy": busy, "clock": now}
            encoded = json.dumps(state)
        with contextlib.suppress(Exception):  # Ray is shutting down
            from ray.experimental.internal_kv import _internal_kv_put

            if prefix := _key_prefix():
                _internal_kv_put(prefix + self._id, encoded, namespace=_NAMESPACE)


class _Gatherer:
    """Adds up the processes' published totals for each open run, on that run's `jax` thread."""

    def __init__(self) -> None:
        self._seen: dict[bytes, dict[str, Any]] = {}
        self._by_run: weakref.WeakKeyDictionary[Emitter, dict[Column, float]]
        self._by_run = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def __call__(self, emitter: Emitter, closing: bool) -> None:
        if not (prefix := _key_prefix()):
            return
        from ray.experimental import internal_kv as kv

        call_stats.publish()
        if closing:  # for the other processes' last calls, which in a short run are all of them
            time.sleep(1.4 * _PUBLISH_SECONDS)
        keys = kv._internal_kv_list(prefix, namespace=_NAMESPACE)
        stored = {key: kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys}
        with self._lock:
            states = {key: json.loads(value) for key, value in stored.items() if value}
            readings = self._by_run.setdefault(emitter, {})
            self._add(readings, states)
            if readings:
                emitter.readings(readings)
        if closing and keys:
            kv._internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)

    def _add(self, readings: dict[Column, float], states: dict[bytes, dict[str, Any]]) -> None:
        shares = defaultdict(list)
        for key, state in states.items():
            before, self._seen[key] = self._seen.get(key), state
            for method, totals in state["methods"].items():
                earlier = before["methods"].get(method) if before else None
                if totals == earlier:
                    continue
                for position, metric in enumerate(c.RAY_TOTALS):
                    column = _column(metric, method)
                    added = totals[position] - (earlier[position] if earlier else 0.0)
                    readings[column] = readings.get(column, 0.0) + added
                column = _column(c.RAY_CONCURRENCY, method)
                readings[column] = max(readings.get(column, 0.0), totals[CONCURRENCY])
            if state["actor"] and before and state["clock"] > before["clock"]:
                share = (state["busy"] - before["busy"]) / (state["clock"] - before["clock"])
                shares[_column(c.RAY_BUSY, state["actor"])].append(min(share, 1.0))
        # An actor that reported nothing is idle or gone; it is left out unless all are.
        for column in {*shares, *(k for k in readings if k.name == c.RAY_BUSY.journal)}:
            readings[column] = sum(shares[column]) / max(1, len(shares[column]))


def _column(metric: Metric, label: str) -> Column:
    return Column(metric.journal or "", ((metric.labels[-1], label),))


call_stats = CallStats()
_gatherer = _Gatherer()


def gather_into_runs() -> None:
    if _gatherer not in sessions.SOURCES:
        sessions.SOURCES.append(_gatherer)
