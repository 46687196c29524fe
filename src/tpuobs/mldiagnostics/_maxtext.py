"""Takes a step's tokens and FLOPs from what MaxText records."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tpuobs.recording.opening import current_session
from tpuobs.recording.process.devices import current_devices

# MaxText's name for an amount a device, our setting for the whole job, and the unit.
_AMOUNTS = {
    "perf/per_device_tokens": ("tokens_per_step", 1.0),
    "perf/per_device_tflops": ("flops_per_step", 1e12),
}

_derived: dict[str, float] = {}  # for the current run
_config: dict[str, Any] = {}


def opened(configs: Any) -> None:
    _derived.clear()
    _config.clear()
    if isinstance(configs, Mapping):
        _config["ramps_up"] = configs.get("enable_rampup_batch_size") is True


def recorded(name: Any, value: Any) -> None:
    if not (isinstance(name, str) and name in _AMOUNTS and isinstance(value, int | float)):
        return
    setting, unit = _AMOUNTS[name]
    session = current_session()
    # What the user has set wins.
    if session is None or getattr(session.settings, setting) or _derived.get(setting) == value:
        return
    with session.errors.contained(f"take {setting} from {name}"):
        if (devices := current_devices()) and 0 < value * unit * devices.count < math.inf:
            _derived[setting] = value
            # MaxText sends these only once its batch has reached full size.
            session.set_amount(setting, value * unit * devices.count, not _config.get("ramps_up"))
