"""Uploads finished traces to a store."""

from __future__ import annotations

import itertools
from pathlib import Path

from tpuobs.journal.progress import receipt_path
from tpuobs.model import layout
from tpuobs.model.errors import DeliveryError
from tpuobs.model.sidecar_options import Options
from tpuobs.sinks.base import Shipment, Sink, Transfer
from tpuobs.sinks.freeing import Freer
from tpuobs.store import store_at
from tpuobs.store.base import Store

_MOST_NAMES = 1000


def _traces(folder: Path) -> list[Path]:
    return sorted((folder / layout.PROFILES).glob(f"*/*{layout.TRACE_SUFFIX}"))


class Traces(Sink):
    """Uploads traces to one store, and frees those that it holds."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._freer = Freer(store)

    def begin(self, shipment: Shipment) -> Transfer:
        return _Uploads(self._store, shipment)

    def tend(self, folder: Path, live_runs: list[str]) -> None:
        self._freer.free_traces(folder)


class _Uploads(Transfer):
    """Uploads one of the run's traces each turn. A trace's receipt says where it went."""

    def __init__(self, store: Store, shipment: Shipment) -> None:
        super().__init__(shipment)
        self._store = store
        self._captures_sent: int | None = 0  # as the card counts them; None to look again

    def advance(self, hurry: bool) -> bool:
        card = self.shipment.card
        if card.captures == self._captures_sent and not (hurry or card.closed):
            return False
        for trace in _traces(self.shipment.folder):
            receipt = receipt_path(self._store.location, trace)
            if not receipt.exists():
                stored = self._upload(card.run, trace)
                layout.make_folder(receipt.parent)
                layout.replace_file(receipt, stored.encode())
                return True
        self._captures_sent = card.captures
        self.shipment.state.done = card.closed
        return False

    def _upload(self, run: str, trace: Path) -> str:
        """An earlier attempt, on other machines, may have used the capture's name."""
        own_rank = "-" + trace.name.rpartition("-")[2]
        for capture in itertools.islice(layout.capture_names(trace.parent.name), _MOST_NAMES):
            folder = f"{run}/{layout.PROFILES}/{capture}"
            path = f"{folder}/{trace.name}"
            if any(entry.path.endswith(own_rank) for entry in self._store.written(f"{folder}/")):
                is_ours = self._store.holds(path, trace)
            else:
                is_ours = self._store.add(path, trace)
            if is_ours:
                return path
        raise DeliveryError(f"Every name for {trace.parent.name} is taken.", retryable=False)

    def audit(self, by_content: bool) -> bool:
        is_whole = True
        for trace in _traces(self.shipment.folder):
            receipt = receipt_path(self._store.location, trace)
            if not receipt.exists():
                is_whole = is_whole and not self.shipment.state.done
            elif not self._has(receipt.read_text(), trace, by_content):
                # Whatever is there stays: another attempt may have taken the name since.
                receipt.unlink(missing_ok=True)
                self._captures_sent, is_whole = None, False
        return is_whole

    def _has(self, path: str, trace: Path, by_content: bool) -> bool:
        for entry in self._store.written(path):
            if entry.path == path and entry.size == trace.stat().st_size:
                return not by_content or self._store.matches(entry, trace)
        return False


def create(store: str, options: Options) -> Traces:
    return Traces(store_at(store))
