"""Which destinations a writer's journal goes to, and how to make the sink for each."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tpuobs.journal import progress
from tpuobs.model import imports
from tpuobs.model.errors import DeliveryError
from tpuobs.model.records import Card
from tpuobs.model.settings import require_extras
from tpuobs.sidecar.options import Options
from tpuobs.sinks.base import Sink
from tpuobs.sinks.mirror import Mirror
from tpuobs.sinks.stdout import Stdout
from tpuobs.sinks.traces import Traces
from tpuobs.store import open_store


class Destination(NamedTuple):
    sink: str
    target: str | None = None  # a store, or a project

    @property
    def key(self) -> str:
        return progress.key(self.sink, self.target)

    @property
    def is_in_a_store(self) -> bool:
        return self.target is not None and self.sink != "cloud-logging"

    def __str__(self) -> str:
        return (self.target or "") if self.sink in ("store", "profiles") else self.sink


def destinations(card: Card, options: Options) -> set[Destination]:
    """Those in the sidecar's flags, and those in the run's own settings."""
    stores = [s for s in (card.store, options.store) if s and Path(s) != options.dir]
    exports = {*card.export, *options.exports} - {"prometheus", "cloud-logging"}
    found = {Destination(name) for name in exports}
    # Traces go by themselves, so that a long upload holds up no heartbeat.
    stored = {"store", "profiles"} | exports & {"tensorboard"}
    found |= {Destination(sink, store) for store in stores for sink in stored}
    if "cloud-logging" in card.export:
        found.add(Destination("cloud-logging", card.project or options.project))
    if "cloud-logging" in options.exports:
        found.add(Destination("cloud-logging", options.project or card.project))
    return found


def make_sink(destination: Destination, options: Options) -> Sink:
    """Each client library is imported only if its destination is in use."""
    sink, target = destination
    require_extras(None, [sink])
    if sink in ("store", "profiles"):
        return (Mirror if sink == "store" else Traces)(open_store(target))
    if sink == "cloud-logging":
        with imports.IN_TURN:
            from tpuobs.sinks.cloud_logging import CloudLogging

        return CloudLogging(target, options.all_ranks)
    if sink == "otlp":
        with imports.IN_TURN:
            from tpuobs.sinks.otlp import Otlp

        return Otlp()
    if sink == "tensorboard":
        with imports.IN_TURN:
            from tpuobs.sinks.tensorboard import TensorBoard

        return TensorBoard(open_store(target) if target else None, options.all_ranks)
    if sink == "stdout":
        return Stdout(options.all_ranks)
    raise DeliveryError(f"This tpuobs has no destination {sink!r}. Upgrade it.", retryable=False)
