"""Uploads finished traces to a store."""

from __future__ import annotations

import itertools
from pathlib import Path

from tpuobs.journal.progress import receipt_path
from tpuobs.model import layout
from tpuobs.model.errors import DeliveryError
from tpuobs.model.records import Card
from tpuobs.model.sidecar_options import Options
from tpuobs.sinks.base import Shipment, Sink
from tpuobs.sinks.freeing import Freer
from tpuobs.store import store_at
from tpuobs.store.base import Store


def _traces(folder: Path) -> list[Path]:
    return sorted((folder / layout.PROFILES).glob(f"*/*{layout.TRACE_SUFFIX}"))


class Traces(Sink):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._freer = Freer(store)

    def advance(self, shipment: Shipment, hurry: bool) -> bool:
        card = shipment.card
        if card.captures == shipment.scratch.get("captures", 0) and not (hurry or card.closed):
            return False
        for trace in _traces(shipment.folder):
            receipt = receipt_path(self._store.location, trace)
            if not receipt.exists():
                stored = self._upload(card.run, trace)
                layout.make_folder(receipt.parent)
                layout.replace_file(receipt, stored.encode())
                return True
        shipment.scratch["captures"] = card.captures
        shipment.state.done = card.closed
        return False

    def _upload(self, run: str, trace: Path) -> str:
        """An earlier attempt, on other machines, may have used the capture's name."""
        own_rank = "-" + trace.name.rpartition("-")[2]
        for capture in itertools.islice(layout.capture_names(trace.parent.name), 1000):
            folder = f"{run}/{layout.PROFILES}/{capture}"
            path = f"{folder}/{trace.name}"
            rivals = [e.path for e in self._store.entries(folder) if e.path.endswith(own_rank)]
            if self._store.holds(path, trace) if rivals else self._store.add(path, trace):
                return path
        raise DeliveryError(f"Every name for {trace.parent.name} is taken.", retryable=False)

    def still_has(self, folder: Path, card: Card) -> bool:
        receipts = [receipt_path(self._store.location, trace) for trace in _traces(folder)]
        if not (sent := {r: r.read_text() for r in receipts if r.exists()}):
            return not receipts
        stored = {entry.path for entry in self._store.entries(f"{card.run}/{layout.PROFILES}")}
        for receipt, path in sent.items():
            if path not in stored:
                receipt.unlink(missing_ok=True)
        return all(receipt.exists() for receipt in receipts)

    def tend(self, folder: Path, live_runs: list[str]) -> None:
        self._freer.free_traces(folder)


def create(store: str, options: Options) -> Traces:
    return Traces(store_at(store))
