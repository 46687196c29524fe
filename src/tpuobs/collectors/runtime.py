"""What the runtime service has and the SDK hides: ids, buckets, errors and further ports.

It also reads the runtime's gauges, which are used wherever the SDK does not supply them.
"""

from __future__ import annotations

import importlib.util
import math
import os
import time
from typing import TYPE_CHECKING, Any

from tpuobs.collectors import base, sdk_rows
from tpuobs.collectors.base import Context, Poll
from tpuobs.collectors.device_chip_map import DeviceChipMap
from tpuobs.collectors.tpumonitoring import SLOW_POLLS
from tpuobs.model import catalogue as c
from tpuobs.model import imports, records
from tpuobs.model.catalogue import Metric, Sample

if TYPE_CHECKING:
    from tpuobs.collectors.runtime_client import RuntimeClient

_GAUGES = {
    "duty_cycle_pct": "tpu.runtime.tensorcore.dutycycle.percent",
    "hbm_capacity_usage": "tpu.runtime.hbm.memory.usage.bytes",
    "hbm_capacity_total": "tpu.runtime.hbm.memory.total.bytes",
    "runtime_hbm_utilization": "tpu.runtime.hbm.utilization.percent",
    "idle_duration": "tpu.runtime.tensorcore.idle_duration.seconds",
}
_ERRORS = {
    "slice.error.detected.gauge": (c.SLICE_ERROR, "type"),
    "megascale.error.detected.gauge": (c.MEGASCALE_ERROR, "error_type"),
}
_MOST_CHIPS = 8


def _full_name(stem: str) -> str:
    if stem.startswith("hlo"):
        return f"{stem}.distribution.microseconds"
    return f"{stem}.{'Mbps' if 'rate' in stem else 'microsecond'}.cumulative.distribution"


def _ports() -> list[int]:
    """With a process a chip, each has its own port, counting up from the SDK's."""
    listed = os.environ.get("TPU_RUNTIME_METRICS_PORTS", "").replace(",", " ").split()
    ports = {int(port) for port in listed if port.isascii() and port.isdigit()}
    return sorted(ports | {*range(base.RUNTIME_PORT, base.RUNTIME_PORT + _MOST_CHIPS)})


class Runtime:
    """Keeps a client for each runtime port that listens.

    The TPU polling thread owns it; the main thread calls only `core_states`. After a failed poll it
    forgets its clients and device ids, since the next workload may number devices differently.
    """

    def __init__(self, chip_map: DeviceChipMap, deadline: float = 2.0) -> None:
        self._installed = importlib.util.find_spec("tpu_info") is not None
        self._chip_map = chip_map
        self._deadline = deadline
        self._clients: dict[int, RuntimeClient] = {}
        self._polls = 0
        self._slow: list[Sample] = []
        self._errors: set[tuple[Metric, tuple[str, ...]]] = set()

    def poll(self) -> Poll:
        if not self._installed:
            return Poll(problem=base.NO_TPU_INFO)
        poll = Poll()
        try:
            self._connect()
            if self._clients:
                self._read(poll)
            else:
                poll.problem = base.NO_WORKLOAD
        except TimeoutError:
            poll = Poll(problem=base.NO_ANSWER)
        if poll.problem:
            self.close()
            self._chip_map.sdk_ids, self._chip_map.all_ids, self._polls = {}, {}, 0
        return poll

    def core_states(self) -> dict[str, Any]:
        """For a hang: where each core is. Empty if that cannot be had."""
        try:
            return {
                k: v
                for client in [*self._clients.values()]
                for k, v in client.core_states().items()
            }
        except (TimeoutError, ValueError):  # no answer, or closed by the polling thread
            return {}

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    def _connect(self) -> None:
        for port in _ports():
            if not base.is_listening(f"localhost:{port}"):
                if client := self._clients.pop(port, None):
                    client.close()
            elif port not in self._clients:
                with imports.IN_TURN:
                    from tpuobs.collectors.runtime_client import RuntimeClient

                self._clients[port] = RuntimeClient(port, self._deadline)

    def _points(self, name: str) -> list[tuple[int, Any]]:
        """One port that is stuck, or is some other service, does not hide the rest."""
        found = []
        for port, client in sorted(self._clients.items()):
            try:
                found += [(port, point) for point in client.points(name)]
            except TimeoutError:
                self._clients.pop(port).close()
                if not self._clients:
                    raise
        return found

    def _read(self, poll: Poll) -> None:
        from tpuobs.collectors import runtime_client as wire

        for sdk_name, name in _GAUGES.items():
            self._read_gauge(poll, *sdk_rows.PER_DEVICE[sdk_name], name)
        for _, point in self._points("hlo.queue.size.gauge"):
            poll.samples.append(Sample(c.HLO_QUEUE, (wire.label(point),), wire.gauge(point)))
        self._read_errors(poll)
        if self._polls % SLOW_POLLS == 0:
            self._slow = self._read_slow_ones()
            poll.samples += self._slow
        else:
            poll.kept = self._slow
        self._polls += 1
        poll.samples = [sample for sample in poll.samples if math.isfinite(sample.value)]
        poll.problem = None if poll.samples else base.NO_READINGS

    def _read_gauge(self, poll: Poll, metric: Metric, divisor: int, name: str) -> None:
        from tpuobs.collectors import runtime_client as wire

        points = [
            (port, p.attribute.value.int_attr, wire.gauge(p)) for port, p in self._points(name)
        ]
        ports = sorted({port for port, _, _ in points})
        if len(points) == len(ports) > 1 and len({device for _, device, _ in points}) == 1:
            # Each process numbers its one chip 0, so the port tells them apart.
            points = [(port, port - base.RUNTIME_PORT, value) for port, _, value in points]
        values = {device: sdk_rows.scaled(value, 1 / divisor) for _, device, value in points[::-1]}
        self._chip_map.all_ids[metric] = sorted(values)
        self._chip_map.sdk_ids[metric] = sorted(
            {device for port, device, _ in points if port == base.RUNTIME_PORT}
        )
        placed = self._chip_map.by_id(metric, values) if values else []
        if placed is None:
            poll.dropped["unplaced_reading"] = poll.dropped.get("unplaced_reading", 0) + len(values)
        poll.samples += placed or []

    def _read_errors(self, poll: Poll) -> None:
        from tpuobs.collectors import runtime_client as wire

        raised = set()
        for name, (metric, key) in _ERRORS.items():
            for _, point in self._points(name):
                details = wire.attributes(point)
                sample = Sample(metric, (details.get(key, "unknown"),), wire.gauge(point))
                poll.samples.append(sample)
                if sample.value > 0:
                    raised.add((metric, sample.labels))
                    if (metric, sample.labels) not in self._errors:
                        message = details.get("error_message") or sample.labels[0]
                        is_hang = sample.labels[0] == "HANG_DETECTED"
                        failure = "megascale_hang" if is_hang else "slice_failure"
                        fields = {"failure": failure, "message": message[:4096]}
                        event = records.event("runtime_error", time.time(), None, fields, "error")
                        poll.notes.append(event)
        self._errors = raised

    def _read_slow_ones(self) -> list[Sample]:
        from tpuobs.collectors import runtime_client as wire

        uptimes = self._points("tpu.runtime.uptime.seconds.gauge")
        samples = [Sample(c.UPTIME, (), wire.gauge(point)) for _, point in uptimes[:1]]
        for sdk_name, (stem, _, metric) in c.DISTRIBUTIONS.items():
            factor = sdk_rows.base_unit_factor(sdk_name)
            for _, point in self._points(_full_name(stem)):
                if (spread := point.distribution).count:
                    labels = (wire.label(point),) if metric.labels else ()
                    total = sdk_rows.scaled(spread.mean * spread.count, factor)
                    samples.append(Sample(metric, labels, total, wire.buckets(spread, factor)))
        return samples


def create(context: Context) -> Runtime:
    return Runtime(context.chip_map)
