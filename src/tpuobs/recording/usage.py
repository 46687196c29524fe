"""This process's CPU and memory. A sidecar in another container could not see them."""

from __future__ import annotations

import contextlib
import mmap
import time
from pathlib import Path

from tpuobs.model import catalogue
from tpuobs.model.records import Column


class ProcessUsage:
    def __init__(self) -> None:
        self._last = (time.monotonic(), time.process_time())

    def sample(self) -> dict[Column, float]:
        """Empty until a second has passed."""
        now, cpu = time.monotonic(), time.process_time()
        if now - self._last[0] < 1:
            return {}
        readings = {Column(catalogue.TRAINER_CPU): (cpu - self._last[1]) / (now - self._last[0])}
        self._last = (now, cpu)
        with contextlib.suppress(OSError):  # macOS has no /proc
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            readings[Column(catalogue.TRAINER_MEMORY)] = pages * mmap.PAGESIZE
        return readings
