"""One delivery loop for every destination, each on its own thread."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection

from tpuobs.journal import progress
from tpuobs.model.destinations import Destination
from tpuobs.model.errors import DeliveryError
from tpuobs.model.records import Card
from tpuobs.model.sidecar_options import Options
from tpuobs.sidecar import back_off
from tpuobs.sidecar.back_off import RetryState
from tpuobs.sidecar.shipments import Shipments
from tpuobs.sidecar.sink_health import Health
from tpuobs.sidecar.watcher import Runs
from tpuobs.sinks.base import Shipment, Sink
from tpuobs.sinks.factory import make_sink

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0
# A failing sender leaves its lock free for at least the first, and `sync` looks more often.
_SHORTEST_PAUSE = 0.25
_LOCK_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 5.0


class Route:
    """With `recheck`, a store is asked whether it still has what it was once sent."""

    def __init__(self, destination: Destination, options: Options, recheck: bool) -> None:
        self.destination = destination
        self.steps_taken = 0
        self.caught_up_at = 0.0  # when the last pass that left nothing waiting began
        self.hurry = False
        self.done: set[str] = set()
        self.cards: list[Card] = []
        self._options = options
        self._recheck = recheck and destination.is_in_a_store
        self._sink: Sink | None = None
        self._shipments = Shipments(options.dir, destination)
        # By writer and whether it had closed, so that closing cuts a back-off short.
        self._retries: dict[tuple[str, bool], RetryState] = {}
        self._connecting: RetryState | None = None
        self._tending: RetryState | None = None
        self._worked = False  # for some shipment, in this pass
        self._errors = 0
        self._behind_since: float | None = None
        self._wake = threading.Event()
        threading.Thread(target=self._run, name=destination.sink, daemon=True).start()

    def assign(self, cards: list[Card]) -> None:
        before, self.cards = self.cards, cards
        if set(map(_stage, cards)) - set(map(_stage, before)):
            self._wake.set()

    def wake(self) -> None:
        self._wake.set()

    def error(self, card: Card) -> DeliveryError | None:
        """Why our own last try at that writer failed."""
        retry = self._retries.get(_stage(card))
        return retry.error if retry else None

    def is_refused(self, card: Card) -> bool:
        error = self.error(card)
        return error is not None and not error.retryable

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
            if self._pass(hurry):
                continue
            if not self._retries:
                self._behind_since = None
                self.caught_up_at = began if hurry else self.caught_up_at
            self._wake.wait(self._pause(hurry))

    def _pause(self, hurry: bool) -> float:
        if hurry and self.unsent and not self._shipments.open:
            return _LOCK_POLL_SECONDS
        waits = [retry.wait(hurry) for retry in self._retries.values()]
        return max(_SHORTEST_PAUSE, min([_IDLE_SECONDS, *waits]))

    def _pass(self, hurry: bool) -> bool:
        """Gives every shipment a turn, so that one run's trouble holds up no other."""
        self.done &= {card.writer for card in self.cards}
        cards, was_failing = self.unsent, bool(self._retries)
        more = self._worked = False
        for card in cards:
            retry = self._retries.get(_stage(card))
            try:
                if not (retry and retry.wait(hurry)):
                    more |= self._turn(card, hurry)
            except Exception as error:
                retry = self._retries[_stage(card)] = self._failed(error, retry)
                self._shipments.note_error(card, str(retry.error))
                if not retry.error.retryable:  # it makes room for other runs
                    self._shipments.open.pop(card.writer, None)
        cards = [card for card in cards if card.writer not in self.done]
        self._retries = {s: self._retries[s] for s in map(_stage, cards) if s in self._retries}
        failing = {writer for writer, _ in self._retries}
        self._shipments.keep({card.writer for card in cards}, failing)
        if was_failing and not failing:
            log.info("%s: sending again", self.destination)
        if self._worked and not hurry:
            self._tend()
        return more

    def _turn(self, card: Card, hurry: bool) -> bool:
        shipment = self._shipments.held(card)
        if shipment is None and not self._is_sent(card) and self._shipments.has_room_for(card):
            shipment = self._shipments.take(card)
        if shipment is None:
            return False
        more = self._advance(shipment, hurry)
        self._retries.pop(_stage(card), None)
        self._worked = True
        if shipment.state.done:
            self.done.add(card.writer)
            del self._shipments.open[card.writer]
        return more or shipment.state.done  # another may be waiting for its place

    def _is_sent(self, card: Card) -> bool:
        """By us in an earlier life, or by another sidecar."""
        folder, key = self._options.dir / card.run, self.destination.key
        state = progress.load(folder, key, card.writer)
        if state.done and self._recheck:
            state.done = self._connected().still_has(folder, card)
            self.steps_taken += 1
            if not state.done:
                progress.save(folder, key, card.writer, self._shipments.beginning(card))
        if state.done:
            self.done.add(card.writer)
        elif not state.error and card.writer in self._shipments.open:
            self._retries.pop(_stage(card), None)  # another sidecar has done better
        return state.done

    def _advance(self, shipment: Shipment, hurry: bool) -> bool:
        state, asks = shipment.state, progress.asks(shipment.folder)
        if state.sending is None:
            shipment.answering = asks
        more = self._connected().advance(shipment, hurry or asks != state.answered)
        self.steps_taken += more
        answered = state.answered if more else shipment.answering
        if state.done or state.error or answered != state.answered:
            state.error, state.answered = None, answered
            shipment.save()
        return more

    def _connected(self) -> Sink:
        """Looking for credentials is slow, so it is not done again for each of many runs."""
        if self._sink is None:
            last = self._connecting
            if (
                last
                and not last.error.retryable
                and time.monotonic() < last.at + _RECONNECT_SECONDS
            ):
                raise last.error.with_traceback(None)
            try:
                self._sink = make_sink(self.destination, self._options)
            except Exception as error:
                self._connecting = back_off.after(error, last)
                raise
        return self._sink

    def _tend(self) -> None:
        if self._tending and self._tending.wait(hurry=False):
            return
        live_runs = {s.card.run for s in self._shipments.open.values() if not s.card.closed}
        try:
            self._connected().tend(self._options.dir, list(live_runs))
            self._tending = None
        except Exception as error:
            self._tending = self._failed(error, self._tending)

    def _failed(self, error: Exception, earlier: RetryState | None) -> RetryState:
        retry = back_off.after(error, earlier)
        known = (t for t in (earlier, *self._retries.values()) if t)
        if not any(str(retry.error) == str(other.error) for other in known):
            log.warning("%s: %s", self.destination, retry.error)
        self._errors += 1
        return retry


def _stage(card: Card) -> tuple[str, bool]:
    return card.writer, card.closed


class Delivery:
    def __init__(
        self, options: Options, *, leave: Collection[str] = (), recheck: bool = False
    ) -> None:
        """`leave` names the sinks that are for some other process to send to."""
        self.routes: dict[Destination, Route] = {}
        self._options = options
        self._leave, self._recheck = leave, recheck
        self._known: dict[str, set[Destination]] = {}

    def update(self, runs: Runs) -> None:
        assigned: dict[Destination, list[Card]] = {key: [] for key in self.routes}
        known, self._known = self._known, {}
        for run, cards in runs.items():
            for card in cards if self._options.run in (None, run) else ():
                wanted = known.get(card.writer) or self._options.destinations(card)
                self._known[card.writer] = wanted
                for destination in wanted:
                    if destination.sink not in self._leave:
                        assigned.setdefault(destination, []).append(card)
        for destination, cards in assigned.items():
            if destination not in self.routes:
                self.routes[destination] = Route(destination, self._options, self._recheck)
            self.routes[destination].assign(cards)

    def is_done(self) -> bool:
        return not any(route.unsent for route in self.routes.values())

    def hurry(self) -> None:
        """Sends everything that has been written, at once, and cuts any back-off short."""
        for route in self.routes.values():
            if not route.hurry:
                route.hurry = True
                route.wake()

    def health(self) -> list[Health]:
        return [route.health for route in self.routes.values()]
