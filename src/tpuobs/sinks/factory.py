"""Makes the sink for a destination. A client library is imported only if it is in use."""

from __future__ import annotations

import importlib

from tpuobs.model import imports
from tpuobs.model.destinations import SINKS, Destination, require_extras
from tpuobs.model.errors import DeliveryError
from tpuobs.model.sidecar_options import Options
from tpuobs.sinks.base import Sink


def make_sink(destination: Destination, options: Options) -> Sink:
    """Calls `create(target, options)` in the module that SINKS names."""
    if destination.sink not in SINKS:
        message = f"This tpuobs has no destination {destination.sink!r}. Upgrade it."
        raise DeliveryError(message, retryable=False)
    require_extras(None, [destination.sink])
    with imports.IN_TURN:
        module = importlib.import_module(f"tpuobs.sinks.{SINKS[destination.sink].module}")
    sink: Sink = module.create(destination.target, options)
    return sink
