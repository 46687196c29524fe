"""The host's CPU, memory, disk and network."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from tpuobs.collectors.base import Context, Poll
from tpuobs.model import catalogue as c
from tpuobs.model.catalogue import Sample


def _busy_and_total() -> tuple[float, float]:
    times = psutil.cpu_times()._asdict()
    # Linux counts a guest's time under `user` as well.
    total = sum(seconds for mode, seconds in times.items() if not mode.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0.0), total


class Host:
    """Reads psutil on its polling thread. CPU use needs two polls, so the first has none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cpu: tuple[float, float] | None = None

    def poll(self) -> Poll:
        memory = psutil.virtual_memory()
        values: dict[c.Metric, float] = {
            c.HOST_MEMORY_USED: memory.total - memory.available,
            c.HOST_MEMORY_TOTAL: memory.total,
        }
        before, self._cpu = self._cpu, _busy_and_total()
        if before and self._cpu[1] > before[1]:
            share = (self._cpu[0] - before[0]) / (self._cpu[1] - before[1])
            values[c.HOST_CPU] = min(max(share, 0.0), 1.0)
        # Each of these is missing in some sandboxes.
        with contextlib.suppress(OSError):
            values[c.HOST_DISK_FREE] = psutil.disk_usage(str(self._folder)).free
        with contextlib.suppress(OSError, NotImplementedError):
            if disks := psutil.disk_io_counters():
                values |= {
                    c.HOST_DISK_READ: disks.read_bytes,
                    c.HOST_DISK_WRITTEN: disks.write_bytes,
                }
        with contextlib.suppress(OSError):
            counters = psutil.net_io_counters(pernic=True)
            links = [link for name, link in counters.items() if name not in ("lo", "lo0")]
            values[c.HOST_RECEIVED] = sum(link.bytes_recv for link in links)
            values[c.HOST_SENT] = sum(link.bytes_sent for link in links)
        return Poll([Sample(metric, (), value) for metric, value in values.items()])

    def close(self) -> None:
        pass


def create(context: Context) -> Host:
    return Host(context.options.dir)
