"""The chips on the PCI bus, and the processes that hold them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from tpuobs.collectors.base import Context, Poll
from tpuobs.model import catalogue
from tpuobs.model.catalogue import Sample
from tpuobs.model.chips import LocalChip

# Reading every process's descriptors is slow on a busy host.
_SCAN_SECONDS = 30.0


def owners(chips: Sequence[LocalChip], proc: Path = Path("/proc")) -> dict[int, tuple[int, str]]:
    """The pid and name of each chip's holder, among the processes that this user may see."""
    chip_of = {file: index for index, chip in enumerate(chips) for file in chip.device_files}
    if not chip_of:
        return {}
    found = {}
    for process in proc.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # another user's, or gone
            for descriptor in os.scandir(process / "fd"):
                with contextlib.suppress(OSError):
                    if (index := chip_of.get(os.readlink(descriptor.path))) is not None:
                        name = (process / "comm").read_text(errors="replace").strip()
                        found[index] = (int(process.name), name)
    return found


class Pci:
    """Reports each chip and its holder, on its polling thread.

    Holders are remembered between scans, but never after their process has gone.
    """

    def __init__(self, chips: Sequence[LocalChip], proc: Path = Path("/proc")) -> None:
        self._chips, self._proc = chips, proc
        self._owners: dict[int, tuple[int, str]] = {}
        self._next_scan = 0.0

    def poll(self) -> Poll:
        any_gone = not all((self._proc / str(pid)).exists() for pid, _ in self._owners.values())
        if any_gone or time.monotonic() >= self._next_scan:
            self._owners = owners(self._chips, self._proc)
            self._next_scan = time.monotonic() + _SCAN_SECONDS
        samples = [
            Sample(catalogue.CHIP_INFO, (str(index), chip.chip.name, chip.address), 1)
            for index, chip in enumerate(self._chips)
        ]
        for index, (pid, name) in self._owners.items():
            samples.append(Sample(catalogue.CHIP_OWNER, (str(index), str(pid), name), 1))
        return Poll(samples)

    def close(self) -> None:
        pass


def create(context: Context) -> Pci:
    return Pci(context.chips)
