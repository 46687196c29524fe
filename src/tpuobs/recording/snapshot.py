"""What the monitors may know of the loop. Both types are immutable, so any thread may read them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Written(NamedTuple):
    """What the writer thread had worked out when it last ran."""

    rank: int
    first_step: int | None
    completed: int | None  # the last step that did
    on_chips: bool
    latest_loss: float | None
    non_finite_losses: int
    seconds: Mapping[str, float]  # by category
    performance: Mapping[str, float]  # what `run.performance()` returns


class LoopSnapshot(NamedTuple):
    thread: int  # the training thread
    step: int | None  # the latest that was dispatched
    activity: int  # changes whenever the host or the device gets anything done
    phase: str | None  # that the host is in
    is_waiting: bool  # for device work
    device_phase: str | None  # in which that work was dispatched
    sees_each_step: bool  # through marks or programs, however rarely the loop logs
    written: Written
