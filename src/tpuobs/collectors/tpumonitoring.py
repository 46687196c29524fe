"""Every metric that libtpu's monitoring SDK offers."""

from __future__ import annotations

import importlib.util
import math
import os
import time
from dataclasses import dataclass, field

from tpuobs.collectors import base, sdk_rows
from tpuobs.collectors.base import Context, Poll
from tpuobs.collectors.device_chip_map import DeviceChipMap
from tpuobs.collectors.sdk_process import SdkError, SdkProcess
from tpuobs.model.catalogue import Sample

# Cumulative distributions move slowly, and each call costs a new connection.
SLOW_POLLS = 6


@dataclass
class _Group:
    """Metrics that come from one service at one pace."""

    addresses: list[str]
    seconds: float
    due: float = -math.inf
    samples: list[Sample] = field(default_factory=list)
    problem: str | None = None


def _group_of(name: str) -> str:
    if name in sdk_rows.HOST_AGENT:
        return "agent"
    if name.startswith(("orbax_", "checkpoint_", "pygrain_")):
        return "loaders"
    return "gauges" if name in sdk_rows.PER_DEVICE or name == "hlo_queue_size" else "distributions"


class TpuMonitoring:
    """Asks the SDK's child for each group of metrics at that group's own pace.

    It runs on the TPU polling thread. A group's samples are kept until it is next due, and are
    dropped as soon as asking for them fails.
    """

    def __init__(
        self, chip_map: DeviceChipMap, interval: float, agent_interval: float, deadline: float = 4.0
    ) -> None:
        self._installed = importlib.util.find_spec("libtpu") is not None
        self._chip_map = chip_map
        runtime = [f"localhost:{base.RUNTIME_PORT}"]
        agent = os.environ.get("VBAR_CONTROL_SERVICE_URL", "").strip() or "127.0.0.1:8353"
        self._process = SdkProcess(deadline, agent)
        ports = {os.environ.get(f"{name}_PROMETHEUS_PORT", "9431") for name in ("ORBAX", "PYGRAIN")}
        self._groups = {
            "gauges": _Group(runtime, 0.0),
            "distributions": _Group(runtime, (SLOW_POLLS - 0.5) * interval),
            "loaders": _Group(
                [f"localhost:{port}" for port in ports], (SLOW_POLLS - 0.5) * interval
            ),
            # Frequent calls are reported to crash the agent while a device resets.
            "agent": _Group([agent], agent_interval),
        }

    def poll(self) -> Poll:
        if not self._installed:
            return Poll(problem=base.NO_LIBTPU)
        poll, converter = Poll(), sdk_rows.Converter(self._chip_map)
        gauges = self._groups["gauges"]
        for key, group in self._groups.items():
            if key == "distributions" and gauges.problem:
                group.samples, group.due = [], -math.inf
            elif time.monotonic() < group.due:
                poll.kept += group.samples
            else:
                self._refresh(key, group, converter)
                poll.samples += group.samples
        poll.problem = next((g.problem for g in self._groups.values() if g.problem), None)
        poll.dropped = dict(+converter.dropped)
        return poll

    def _refresh(self, key: str, group: _Group, converter: sdk_rows.Converter) -> None:
        group.samples, group.problem = [], None
        if not any(map(base.is_listening, group.addresses)):
            # The other services are optional, and are simply absent on many hosts.
            group.problem = base.NO_WORKLOAD if key == "gauges" else None
            return
        try:
            names = [name for name in self._process.supported() if _group_of(name) == key]
            if self._process.is_old:  # it gives every row the label of core 0
                names = [name for name in names if name not in sdk_rows.PER_CORE]
            group.due = time.monotonic() + group.seconds
            group.samples = converter.convert(self._process.ask(names))
        except SdkError as error:
            group.problem = str(error)
            return
        if key == "gauges" and not group.samples:
            group.problem = base.NO_READINGS

    def close(self) -> None:
        self._process.close()


def create(context: Context) -> TpuMonitoring:
    return TpuMonitoring(
        context.chip_map, context.options.interval, context.options.host_agent_interval
    )
