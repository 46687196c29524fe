"""Reads one XProf trace with the libraries that know its format."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tpuobs.model.errors import MissingExtraError, TpuobsError

_COLLECTIVE = re.compile(
    r"all[-_](reduce|gather|to[-_]all)|reduce[-_]scatter|collective|^(send|recv|psum)"
)
_COPY = re.compile(r"^(copy|infeed|outfeed)(-start|-done)?$")
_OPCODE = re.compile(r" ([a-z][a-z0-9-]*)\(")

_quieting = threading.Lock()


@dataclass
class Op:
    category: str
    seconds: float = 0.0  # its own, without the ops inside it
    count: int = 0


@dataclass
class Chip:
    index: int
    kind: str | None
    seconds: float = 0.0  # from its first op to the end of its last
    spent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    peak_hbm_bytes: int | None = None
    hbm_bytes: int | None = None


@dataclass
class Trace:
    host: str
    ops: dict[str, Op] = field(default_factory=dict)
    chips: list[Chip] = field(default_factory=list)
    steps: dict[int, float] = field(default_factory=dict)
    steps_on_device: bool = False
    bound_by: dict[str, str] = field(default_factory=dict)  # by op; "Program" is the whole


class _Timed(NamedTuple):
    start: float
    length: float
    text: str


def _category(text: str) -> str:
    name, _, rest = text.removeprefix("%").partition(" = ")
    opcode = match[1] if (match := _OPCODE.search(rest)) else name.partition(".")[0]
    if _COLLECTIVE.search(opcode) or _COLLECTIVE.search(name):
        return "collectives"
    return "copies" if _COPY.match(opcode) else "compute"


def _add_ops(trace: Trace, events: Iterable[_Timed], spent: dict[str, float]) -> None:
    """One line's events. A loop's body lies within the loop's own event."""
    enclosing: list[tuple[float, Op]] = []
    for start, length, text in sorted(events, key=lambda event: (event.start, -event.length)):
        name = text.partition(" = ")[0].removeprefix("%")
        op = trace.ops.get(name) or trace.ops.setdefault(name, Op(_category(text)))
        while enclosing and enclosing[-1][0] < start + length:
            enclosing.pop()
        for owner, sign in ((op, 1), *((outer, -1) for _, outer in enclosing[-1:])):
            owner.seconds += sign * length / 1e12
            spent[owner.category] += sign * length / 1e12
        op.count += 1
        enclosing.append((start + length, op))


def _device_timed(event: Any) -> _Timed:
    # `duration_ns` is adjusted to the host's clock, and can be a tenth out.
    stats = dict(event.stats)
    start = float(stats.get("device_offset_ps", event.start_ns * 1000))
    length = float(stats.get("device_duration_ps", event.duration_ns * 1000))
    return _Timed(start, length, event.name)


def _read_chip(trace: Trace, plane: Any, index: int) -> None:
    chip = Chip(index, dict(plane.stats).get("device_type_string"))
    for line in plane.lines:
        if line.name == "XLA Ops" and (events := [*map(_device_timed, line.events)]):
            chip.seconds = (max(e.start + e.length for e in events) - min(events).start) / 1e12
            _add_ops(trace, events, chip.spent)
        elif line.name == "Steps" and not trace.steps_on_device:
            steps = [event for event in line.events if event.name.split(" ")[-1].isdecimal()]
            trace.steps = {int(e.name.split(" ")[-1]): e.duration_ns / 1e9 for e in steps}
            trace.steps_on_device = bool(steps)
    trace.chips.append(chip)


def _read_host(trace: Trace, plane: Any) -> None:
    for line in plane.lines:
        ops = []
        for event in line.events:
            stats = dict(event.stats)
            if "step_num" in stats and not trace.steps_on_device:
                trace.steps[int(stats["step_num"])] = event.duration_ns / 1e9
            elif "hlo_op" in stats and not trace.chips and not event.name.startswith("end: "):
                ops.append(_Timed(event.start_ns * 1000, event.duration_ns * 1000, stats["hlo_op"]))
        _add_ops(trace, ops, defaultdict(float))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """xprof's native code logs errors even when it succeeds."""
    with _quieting, open(os.devnull, "w") as nowhere:
        saved = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _xprof_tool(path: Path, tool: str) -> Any:
    try:
        from xprof.convert import raw_to_tool_data
    except ImportError:
        return None
    # It writes caches beside its input, so it is shown a link in a folder of its own.
    with tempfile.TemporaryDirectory() as folder, _quiet(), contextlib.suppress(RuntimeError):
        link = Path(folder, "host.xplane.pb")
        link.symlink_to(path.resolve())
        data, _ = raw_to_tool_data.xspace_to_tool_data(
            [str(link)], tool, {"use_saved_result": False}
        )
        return json.loads(data) if data else None
    return None


def _add_memory_and_roofline(trace: Trace, path: Path) -> None:
    allocators = (_xprof_tool(path, "memory_profile") or {}).get("memoryProfilePerAllocator", {})
    for chip in trace.chips:
        summary = allocators.get(str(chip.index), {}).get("profileSummary", {})
        if peak := summary.get("peakStats", {}).get("peakBytesInUse"):
            chip.peak_hbm_bytes, chip.hbm_bytes = int(peak), int(summary.get("memoryCapacity", 0))
    for table in (_xprof_tool(path, "roofline_model") or [])[:1]:
        names = [column["id"] for column in table["cols"]]
        for row in table.get("rows", []):
            cells = {
                name: cell and cell.get("v") for name, cell in zip(names, row["c"], strict=False)
            }
            counted = cells.get("measured_memory_bw") or cells.get("measured_flop_rate")
            if counted and cells.get("bound_by") not in (None, "Unknown"):
                bound = "compute" if cells["bound_by"] == "Compute" else "memory"
                trace.bound_by.setdefault(cells["operation"], bound)


def _profile_data() -> Any:
    for module in ("xprof.profile_data", "jax.profiler"):
        with contextlib.suppress(ImportError):
            # Older JAX has the name, set to None.
            if reader := getattr(importlib.import_module(module), "ProfileData", None):
                return reader
    raise MissingExtraError("Summarising a trace", "xprof")


def read_trace(path: Path) -> Trace:
    try:
        planes = list(_profile_data().from_file(str(path)).planes)
    except (RuntimeError, ValueError):
        planes = []
    if not planes:
        raise TpuobsError(f"{path} is not an XProf trace. Give a whole .xplane.pb file.")
    trace = Trace(path.name.removesuffix(".xplane.pb"))
    for plane in planes:
        if match := re.fullmatch(r"/device:TPU:(\d+)", plane.name):
            _read_chip(trace, plane, int(match[1]))
    for plane in planes:
        if plane.name == "/host:CPU" or plane.name.startswith("/device:GPU"):
            _read_host(trace, plane)
    if trace.chips:
        _add_memory_and_roofline(trace, path)
    return trace
