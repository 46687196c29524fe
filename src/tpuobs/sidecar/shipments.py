"""The shipments that are open for one destination, and the locks that make them ours."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Container
from pathlib import Path

from tpuobs.journal import progress
from tpuobs.journal.locks import Lock
from tpuobs.model import layout
from tpuobs.model.destinations import Destination
from tpuobs.model.records import Card
from tpuobs.sinks.base import Shipment

log = logging.getLogger(__name__)

# Each shipment holds up to a segment in memory.
_MOST_ENDED = 64


class Shipments:
    """The shipments that are open for one destination, and the locks on their runs.

    They belong to the route's thread. A shipment is handed out, and its cursor moved, only while
    this process holds the run's lock for the destination.
    """

    def __init__(self, folder: Path, destination: Destination) -> None:
        self.open: dict[str, Shipment] = {}
        self._folder = folder
        self._destination = destination
        self._locks: dict[str, Lock] = {}

    def held(self, card: Card) -> Shipment | None:
        shipment = self.open.get(card.writer) if card.run in self._locks else None
        if shipment:
            shipment.card = card
        return shipment

    def has_room_for(self, card: Card) -> bool:
        if card.writer in self.open or not card.closed:
            return True
        return sum(shipment.card.closed for shipment in self.open.values()) < _MOST_ENDED

    def take(self, card: Card) -> Shipment | None:
        """None if another sidecar is sending that run."""
        folder, key = self._folder / card.run, self._destination.key
        if not self._lock(card.run):
            return None
        if card.writer not in self.open:
            state = progress.load(folder, key, card.writer)
            if state == progress.Progress():
                state = self.beginning(card)
            self.open[card.writer] = Shipment(folder, key, card, state)
            self.open[card.writer].save()
        return self.held(card)

    def beginning(self, card: Card) -> progress.Progress:
        if self._destination.sink == "profiles":
            return progress.Progress()
        state = progress.beginning(self._folder / card.run, card.writer)
        if state.skipped:
            log.warning(
                "%s: part of %s has been freed, and is not sent", self._destination, card.run
            )
        return state

    def note_error(self, card: Card, message: str) -> None:
        shipment = self.held(card)
        if shipment and shipment.state.error != message and shipment.folder.exists():
            shipment.state.error = message
            with contextlib.suppress(OSError):
                shipment.save()

    def keep(self, wanted: Container[str], failing: Container[str]) -> None:
        """Lets go of runs that are only failing, since `sync` may have better settings."""
        self.open = {writer: s for writer, s in self.open.items() if writer in wanted}
        moving = {s.card.run for writer, s in self.open.items() if writer not in failing}
        for run in set(self._locks) - moving:
            self._locks.pop(run).release()

    def _lock(self, run: str) -> bool:
        folder = self._folder / run
        if run not in self._locks and folder.exists():
            lock = Lock(folder / layout.lock_path(self._destination.key))
            if lock.acquire():
                self._locks[run] = lock
                self._drop_overtaken(run)
        return run in self._locks

    def _drop_overtaken(self, run: str) -> None:
        """The rest go on from the middle of their batch, or a flaky link would never end one."""
        for writer, shipment in list(self.open.items()):
            if shipment.card.run == run:
                ours, saved = shipment.state, progress.load(shipment.folder, shipment.key, writer)
                if saved.done or (saved.cursor, saved.sending) != (ours.cursor, ours.sending):
                    del self.open[writer]
                shipment.state = saved
