"""Runs each collector on a thread of its own, and keeps its latest poll."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections import Counter
from typing import Any, NamedTuple

from tpuobs.collectors import driver_log
from tpuobs.collectors.base import Collector, Poll
from tpuobs.collectors.device_chip_map import DeviceChipMap
from tpuobs.collectors.host import Host
from tpuobs.collectors.pci import Pci
from tpuobs.collectors.runtime import Runtime
from tpuobs.collectors.tpumonitoring import TpuMonitoring
from tpuobs.model import catalogue, chips, layout
from tpuobs.model.catalogue import Sample
from tpuobs.sidecar.options import COLLECTORS, Options

log = logging.getLogger(__name__)

_MOST_WAITING_POLLS = 64


class Result(NamedTuple):
    collector: str
    poll: Poll
    time: float
    seconds: float


def _build(options: Options) -> dict[str, Collector]:
    local = chips.local_chips()
    chip_map = DeviceChipMap(local)
    offsets = options.dir / layout.PRIVATE / "driver-log.json"
    everything: dict[str, Collector] = {
        "tpumonitoring": TpuMonitoring(chip_map, options.interval, options.host_agent_interval),
        "runtime": Runtime(chip_map),
        "pci": Pci(local),
        "host": Host(options.dir),
        "driver_log": driver_log.DriverLog(
            options.driver_logs or driver_log.default_folder(), offsets
        ),
    }
    return {name: everything[name] for name in options.collectors}


class Polling:
    def __init__(self, options: Options) -> None:
        self.latest: dict[str, Result] = {}
        self.dropped: Counter[str] = Counter()
        self._interval = options.interval
        self._collectors = _build(options)
        self._unwritten: queue.Queue[Result] = queue.Queue(_MOST_WAITING_POLLS)
        self._stopped = threading.Event()
        # The runtime goes first, because the SDK's readings take their ids from it.
        tpu: list[str] = [name for name in ("runtime", "tpumonitoring") if name in self._collectors]
        lanes = [tpu, *([name] for name in self._collectors if name not in tpu)]
        self._threads = [
            threading.Thread(target=self._run, args=(lane,), daemon=True) for lane in lanes if lane
        ]
        for thread in self._threads:
            thread.start()

    def _run(self, lane: list[str]) -> None:
        while not self._stopped.is_set():
            began = time.monotonic()
            results = [self._poll(name) for name in lane]
            # Together, so that no series is written from two sources.
            seen: set[object] = set()
            for result in results[::-1]:
                fresh = [s for s in result.poll.samples if (s.metric, s.labels) not in seen]
                seen.update((s.metric, s.labels) for s in result.poll.samples + result.poll.kept)
                self._enqueue(result._replace(poll=Poll(fresh, notes=result.poll.notes)))
            self._stopped.wait(
                max(self._interval - (time.monotonic() - began), self._interval / 10)
            )
        for name in lane:
            self._collectors[name].close()

    def _poll(self, name: str) -> Result:
        began = time.monotonic()
        try:
            poll = self._collectors[name].poll()
        except Exception as error:
            poll = Poll(problem=repr(error))
        before = self.latest.get(name)
        if poll.problem != (before.poll.problem if before else None):
            log.info("%s: %s", name, poll.problem or "reading again")
        self.dropped = self.dropped + Counter(poll.dropped)
        result = Result(name, poll, time.time(), time.monotonic() - began)
        self.latest[name] = result
        return result

    def _enqueue(self, result: Result) -> None:
        try:
            self._unwritten.put_nowait(result)
        except queue.Full:
            self.dropped = self.dropped + Counter(poll_queue=1)

    def take_unwritten(self, *, logs_to_the_end: bool = False) -> list[Result]:
        logs = self._collectors.get("driver_log")
        if logs_to_the_end and isinstance(logs, driver_log.DriverLog):
            self._enqueue(Result("driver_log", logs.poll(to_the_end=True), time.time(), 0.0))
        return [self._unwritten.get() for _ in range(self._unwritten.qsize())]

    def core_states(self) -> dict[str, Any]:
        runtime = self._collectors.get("runtime")
        return runtime.core_states() if isinstance(runtime, Runtime) else {}

    def has_polled_all(self) -> bool:
        return len(self.latest) == len(self._collectors)

    def samples(self) -> list[Sample]:
        """The present readings, each series from one source, and each collector's health."""
        merged: dict[object, Sample] = {}
        latest, health = dict(self.latest), []
        for result in (latest[name] for name in COLLECTORS if name in latest):
            is_fresh = time.time() - result.time < 2 * self._interval + 10
            for sample in result.poll.samples + result.poll.kept if is_fresh else ():
                merged.setdefault((sample.metric.prometheus, sample.labels), sample)
            worked = is_fresh and result.poll.problem is None
            health.append(Sample(catalogue.COLLECTOR_SUCCESS, (result.collector,), worked))
            health.append(Sample(catalogue.COLLECTOR_DURATION, (result.collector,), result.seconds))
        return [*merged.values(), *health]

    def stop(self) -> None:
        self._stopped.set()
        deadline = time.monotonic() + 1
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        if sdk := self._collectors.get("tpumonitoring"):
            sdk.close()  # its thread may be waiting on a child that hangs
