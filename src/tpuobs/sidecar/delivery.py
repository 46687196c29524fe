"""One delivery loop for every destination, each on its own thread."""

from __future__ import annotations

import contextlib
import logging
import random
import threading
import time

from tpuobs.journal import progress
from tpuobs.journal.locks import Lock
from tpuobs.model import layout
from tpuobs.model.errors import DeliveryError, TpuobsError
from tpuobs.model.records import Card
from tpuobs.sidecar.destinations import Destination, destinations, make_sink
from tpuobs.sidecar.options import Options
from tpuobs.sidecar.sink_health import Health
from tpuobs.sidecar.watcher import Runs
from tpuobs.sinks.base import Shipment, Sink

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0
_LONGEST_BACK_OFF = 20.0
_LASTING_ERROR_BACK_OFF = 60.0
_HURRIED_BACK_OFF = 1.0
# Each shipment holds up to a segment in memory.
_MOST_SHIPMENTS = 64


class Route:
    def __init__(self, destination: Destination, options: Options) -> None:
        self.destination = destination
        self.error: DeliveryError | None = None
        self.failures = 0  # in a row
        self.steps_taken = 0
        self.caught_up_at = 0.0  # when the last pass that left nothing waiting began
        self.hurry = False
        self.done: set[str] = set()
        self.cards: list[Card] = []
        self._options = options
        self._sink: Sink | None = None
        self._shipments: dict[str, Shipment] = {}
        self._locks: dict[str, Lock] = {}
        self._errors = 0
        self._behind_since: float | None = None
        self._wake = threading.Event()
        threading.Thread(target=self._run, name=destination.sink, daemon=True).start()

    def assign(self, cards: list[Card]) -> None:
        before, self.cards = self.cards, cards
        if {(c.writer, c.closed) for c in cards} - {(c.writer, c.closed) for c in before}:
            self._wake.set()

    def wake(self) -> None:
        self._wake.set()

    @property
    def unsent(self) -> list[Card]:
        return [card for card in self.cards if card.writer not in self.done]

    @property
    def health(self) -> Health:
        since = self._behind_since
        # A pass that has only just begun is not lag.
        since = since if since and time.time() - since > 1 else None
        return Health(
            self.destination.sink, since, self._errors, getattr(self._sink, "rejected", 0)
        )

    def _run(self) -> None:
        while True:
            self._wake.clear()
            began, hurry = time.monotonic(), self.hurry
            self._behind_since = self._behind_since or time.time()
            try:
                if self._pass(hurry):
                    continue
            except Exception as error:
                self._wake.wait(self._back_off(_as_delivery_error(error)))
                continue
            self._behind_since = None
            if hurry:
                self.caught_up_at = began
            self._wake.wait(_IDLE_SECONDS)

    def _pass(self, hurry: bool) -> bool:
        """Gives every shipment a turn, so that one run's trouble holds up no other."""
        shipments, more_to_open = self._open_shipments()
        more, trouble = False, None
        for shipment in shipments:
            try:
                more |= self._advance(shipment, hurry)
            except Exception as error:
                trouble = _as_delivery_error(error)
                self._note_error(shipment, str(trouble))
        if trouble:
            raise trouble
        if self.error:
            log.info("%s: sending again", self.destination)
        self.error, self.failures = None, 0
        if self._sink and shipments and not hurry:
            live_runs = list({s.card.run for s in shipments if not s.card.closed})
            self._sink.tend(self._options.dir, live_runs)
        return more or (more_to_open and any(s.state.done for s in shipments))

    def _advance(self, shipment: Shipment, hurry: bool) -> bool:
        self._sink = self._sink or make_sink(self.destination, self._options)
        more = self._sink.advance(shipment, hurry)
        self.steps_taken += more
        if shipment.state.done or shipment.state.error:
            shipment.state.error = None
            shipment.save()
        if shipment.state.done:
            self.done.add(shipment.card.writer)
        return more

    def _open_shipments(self) -> tuple[list[Shipment], bool]:
        key, previous = self.destination.key, self._shipments
        self.done &= {card.writer for card in self.cards}
        self._shipments, ended, more = {}, 0, False
        for card in self.unsent:
            folder = self._options.dir / card.run
            if card.closed and ended >= _MOST_SHIPMENTS and card.writer not in previous:
                more = True
            elif shipment := previous.get(card.writer):
                shipment.card = card
                self._shipments[card.writer] = shipment
            elif progress.load(folder, key, card.writer).done:
                self.done.add(card.writer)
            elif self._lock(card.run):  # else another sidecar is sending this run
                state = progress.load(folder, key, card.writer)
                self._shipments[card.writer] = Shipment(folder, key, card, state)
                self._shipments[card.writer].save()
            ended += card.closed and card.writer in self._shipments
        for run in set(self._locks) - {shipment.card.run for shipment in self._shipments.values()}:
            self._locks.pop(run).release()
        return list(self._shipments.values()), more

    def _lock(self, run: str) -> bool:
        folder = self._options.dir / run
        if run not in self._locks and folder.exists():
            lock = Lock(folder / layout.lock_path(self.destination.key))
            if lock.acquire():
                self._locks[run] = lock
        return run in self._locks

    def _note_error(self, shipment: Shipment, message: str) -> None:
        if shipment.state.error != message and shipment.folder.exists():
            shipment.state.error = message
            with contextlib.suppress(OSError):
                shipment.save()

    def _back_off(self, error: DeliveryError) -> float:
        if str(error) != str(self.error):
            log.warning("%s: %s", self.destination, error)
        self.error = error
        self.failures += 1
        self._errors += 1
        pause = min(0.25 * 2 ** min(self.failures, 10), _LONGEST_BACK_OFF)
        pause = pause if error.passing else _LASTING_ERROR_BACK_OFF
        pause = max(pause * random.uniform(0.5, 1.0), min(error.retry_after, 300.0))
        return min(pause, _HURRIED_BACK_OFF) if self.hurry else pause


def _as_delivery_error(error: Exception) -> DeliveryError:
    if isinstance(error, DeliveryError):
        return error
    if isinstance(error, TpuobsError):
        return DeliveryError(str(error), passing=False)
    return DeliveryError(repr(error))


class Delivery:
    def __init__(self, options: Options) -> None:
        self.routes: dict[Destination, Route] = {}
        self._options = options
        self._known: dict[str, set[Destination]] = {}

    def update(self, runs: Runs) -> None:
        assigned: dict[Destination, list[Card]] = {key: [] for key in self.routes}
        known, self._known = self._known, {}
        for run, cards in runs.items():
            for card in cards if self._options.run in (None, run) else ():
                wanted = known.get(card.writer) or destinations(card, self._options)
                self._known[card.writer] = wanted
                for destination in wanted:
                    assigned.setdefault(destination, []).append(card)
        for destination, cards in assigned.items():
            if destination not in self.routes:
                self.routes[destination] = Route(destination, self._options)
            self.routes[destination].assign(cards)

    def is_done(self) -> bool:
        return not any(route.unsent for route in self.routes.values())

    def hurry(self) -> None:
        """Sends everything that has been written, at once, and cuts any back-off short."""
        for route in self.routes.values():
            if not route.hurry:
                route.hurry, route.failures = True, 0
                route.wake()

    def health(self) -> list[Health]:
        return [route.health for route in self.routes.values()]
