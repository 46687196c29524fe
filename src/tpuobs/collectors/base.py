"""What every collector returns."""

from __future__ import annotations

import socket
from dataclasses import dataclass, field
from typing import Protocol

from tpuobs.model.catalogue import Sample
from tpuobs.model.records import Note

RUNTIME_PORT = 8431  # fixed in libtpu's SDK

NO_WORKLOAD = "no TPU workload is running"
NO_ANSWER = "the TPU runtime does not answer"
NO_READINGS = "the TPU runtime answers, but has no readings"


@dataclass
class Poll:
    samples: list[Sample] = field(default_factory=list)  # read just now
    kept: list[Sample] = field(default_factory=list)  # slow-moving ones, from an earlier poll
    notes: list[Note] = field(default_factory=list)
    problem: str | None = None  # why the poll failed, in whole or in part
    dropped: dict[str, int] = field(default_factory=dict)


class Collector(Protocol):
    def poll(self) -> Poll:
        """Must return within a deadline of its own."""

    def close(self) -> None: ...


def is_listening(address: str) -> bool:
    """A cheap look at `host:port` or `unix://path`, before anything heavy is loaded to ask it."""
    try:
        if address.startswith("unix:"):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(1)
                connection.connect(address.removeprefix("unix:").removeprefix("//"))
        else:
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
    except TimeoutError:
        return True  # there, but too stuck to accept
    except (OSError, ValueError, OverflowError):
        return False
    return True
