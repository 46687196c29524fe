"""Runs the slice check from every host at once. They meet at host 0 before JAX can hang."""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections.abc import Sequence
from typing import IO, Any

from tpuobs.checks import slice_check
from tpuobs.checks.result import Check
from tpuobs.model.errors import TpuobsError

PORT = 10432  # and the next one, for JAX's coordinator

_LONGEST_MESSAGE = 1 << 20
_GRACE_SECONDS = 15.0


class _Line:
    """One connection, carrying a line of JSON at a time for the main thread.

    Neither method raises: a peer that has gone, or is late, reads as None.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines: IO[bytes] = connection.makefile("rb")

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # the other end's silence is reported when we read
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, deadline: float) -> Any:
        try:
            self._connection.settimeout(max(0.1, deadline - time.monotonic()))
            return json.loads(self._lines.readline(_LONGEST_MESSAGE))
        except (OSError, ValueError):
            return None


def _gather(address: tuple[str, int], hosts: int, deadline: float) -> dict[int, _Line]:
    lines: dict[int, _Line] = {}
    try:
        server = socket.create_server(address, backlog=hosts)
    except OSError as error:
        raise TpuobsError(
            f"Cannot listen on {address[0]}:{address[1]} ({error.strerror})."
        ) from None
    with server, contextlib.suppress(TimeoutError):
        while len(lines) < hosts - 1 and time.monotonic() < deadline:
            server.settimeout(max(0.1, deadline - time.monotonic()))
            line = _Line(server.accept()[0])
            if (rank := line.receive(time.monotonic() + 5)) in range(1, hosts):
                lines[rank] = line
    return lines


def _lead(address: tuple[str, int], names: Sequence[str], seconds: float) -> list[Check]:
    hosts = len(names)
    lines = _gather(address, hosts, time.monotonic() + seconds) if hosts > 1 else {}
    checks = [slice_check.roll_call(names, [True, *map(lines.get, range(1, hosts))])]
    if checks[0].status == "ok":
        for line in lines.values():
            line.send("probe")
        deadline = time.monotonic() + seconds + _GRACE_SECONDS
        own = slice_check.probe(f"{address[0]}:{address[1] + 1}", hosts, 0, seconds)
        checks = slice_check.judge(
            names, [own, *(lines[n].receive(deadline) for n in range(1, hosts))]
        )
    for line in lines.values():
        line.send(checks)
    return checks


def _follow(
    address: tuple[str, int], names: Sequence[str], rank: int, seconds: float
) -> list[Check]:
    deadline, line = time.monotonic() + seconds, None
    while line is None and time.monotonic() < deadline:
        try:
            line = _Line(socket.create_connection(address, timeout=2))
        except OSError:
            time.sleep(0.2)
    answer = None
    if line:
        line.send(rank)
        answer = line.receive(time.monotonic() + seconds + _GRACE_SECONDS)
        if answer == "probe":
            deadline = time.monotonic() + seconds + 2 * _GRACE_SECONDS
            line.send(
                slice_check.probe(f"{address[0]}:{address[1] + 1}", len(names), rank, seconds)
            )
            answer = line.receive(deadline)
    if not answer:
        return [slice_check.roll_call(names[:1], [None])]
    return [Check(*check) for check in answer]


def check_slice(coordinator: str, names: Sequence[str], rank: int, seconds: float) -> list[Check]:
    """Every host gets the same verdict. `seconds` bounds the wait, and again the probe."""
    host, _, port = coordinator.rpartition(":")
    address = (host, int(port))
    return _lead(address, names, seconds) if rank == 0 else _follow(address, names, rank, seconds)
