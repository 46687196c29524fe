"""The loop that sends every writer to one destination."""

from __future__ import annotations

import logging
import os
import threading
import time

from tpuobs.journal import progress
from tpuobs.model.destinations import STORE, Destination
from tpuobs.model.errors import DeliveryError
from tpuobs.model.records import Card
from tpuobs.model.sidecar_options import Options
from tpuobs.sidecar import back_off
from tpuobs.sidecar.back_off import RetryState
from tpuobs.sidecar.mounts import MountGuard
from tpuobs.sidecar.sending import Sending
from tpuobs.sidecar.shipments import Shipments
from tpuobs.sidecar.sink_health import Health
from tpuobs.sinks.base import Shipment, Sink
from tpuobs.sinks.factory import make_sink

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0
# A failing sender leaves its lock free for at least the first, and `sync` looks more often.
_SHORTEST_PAUSE = 0.25
_LOCK_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 5.0
_STUCK_SECONDS = 20.0


class Route:
    """Gives each assigned writer a turn at one destination, on a thread of its own.

    The main thread only assigns cards, sets `hurry` and reads the public values, except that it
    reports a store that has left the thread stuck. One writer's error backs off no other. A route
    of `tpuobs sync` frees nothing, and believes no cursor until the store has been audited.
    """

    def __init__(self, destination: Destination, options: Options, is_sync: bool) -> None:
        self.destination = destination
        self.caught_up_at = 0.0  # when the last pass that left nothing waiting began
        self.hurry = is_sync
        self.done: set[str] = set()
        self.cards: list[Card] = []
        self._options = options
        self._is_sync = is_sync
        self._turns_taken = 0
        self._sendings: dict[str, Sending] = {}
        # Writers that were sent whole, but are to be audited: whether to compare contents.
        self._doubted: dict[str, bool] = {}
        self._mount_guard: MountGuard | None = None
        if destination.is_in_a_store and os.path.isabs(destination.target or ""):
            self._mount_guard = MountGuard(destination.target or "", options.dir)
        self._busy_since: float | None = None  # of the turn in progress
        self._last_moved: tuple[object, float] = (None, 0.0)
        self._sink: Sink | None = None
        self._shipments = Shipments(options.dir, destination, one_off=is_sync)
        # By writer and whether it had closed, so that closing cuts a back-off short.
        self._retries: dict[tuple[str, bool], RetryState] = {}
        self._connecting: RetryState | None = None
        self._tending: RetryState | None = None
        self._worked = False  # for some shipment, in this pass
        self._errors = self._skipped = 0
        self._said_to_lack: set[str] = set()  # runs
        self._behind_since: float | None = None
        self._wake = threading.Event()
        threading.Thread(target=self._run, name=destination.sink, daemon=True).start()

    def assign(self, cards: list[Card]) -> None:
        before, self.cards = self.cards, cards
        if set(map(_stage, cards)) - set(map(_stage, before)):
            self._wake.set()
        if self.destination.sink == STORE and not self._is_sync:
            self._report_if_stuck()

    def _report_if_stuck(self) -> None:
        """A call to a hung network file system never fails, so the thread cannot say it itself."""
        position, now = (self._busy_since, self.steps_taken), time.monotonic()
        if position != self._last_moved[0]:
            self._last_moved = (position, now)
        elif self._busy_since is not None and now - self._last_moved[1] > _STUCK_SECONDS:
            error = DeliveryError(f"{self.destination} does not answer.")
            for card in self.unsent:
                self._shipments.note_error(card, error)

    @property
    def steps_taken(self) -> int:
        """Rises whenever anything is sent or compared."""
        return self._turns_taken + (self._sink.steps if self._sink else 0)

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
        if since and time.monotonic() - since <= _IDLE_SECONDS:
            since = None  # a pass that has only just begun is not lag
        rejected = self._sink.rejected if self._sink else 0
        return Health(self.destination.sink, since, self._errors, rejected, self._skipped)

    def _run(self) -> None:
        while True:
            self._wake.clear()
            began, hurry = time.monotonic(), self.hurry
            self._behind_since = self._behind_since or began
            if self._pass(hurry):
                continue
            if not self._retries:
                self._behind_since = None
                if hurry:
                    self.caught_up_at = began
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
            self._busy_since = time.monotonic()
            try:
                if not (retry and retry.wait(hurry)):
                    more |= self._turn(card, hurry)
            except Exception as error:
                retry = self._retries[_stage(card)] = self._failed(error, retry)
                self._shipments.note_error(card, retry.error)
                if card.writer in self._sendings:
                    self._sendings[card.writer].failed()
                if not retry.error.retryable:  # it makes room for other runs
                    self._shipments.open.pop(card.writer, None)
        cards = [card for card in cards if card.writer not in self.done]
        self._retries = {s: self._retries[s] for s in map(_stage, cards) if s in self._retries}
        failing = {writer for writer, _ in self._retries}
        self._shipments.keep({card.writer for card in cards}, failing)
        self._sendings = {w: s for w, s in self._sendings.items() if w in self._shipments.open}
        if was_failing and not failing:
            log.info("%s: sending again", self.destination)
        if self._worked and not hurry:
            self._busy_since = time.monotonic()
            self._tend()
        self._busy_since = None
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
        by_content = True if self._is_sync else self._doubted.get(card.writer)
        if state.done and by_content is not None and self.destination.is_in_a_store:
            self._audit_again(Shipment(folder, key, card, state), by_content)
        self._doubted.pop(card.writer, None)
        if state.done:
            self.done.add(card.writer)
        elif not state.error and card.writer in self._shipments.open:
            self._retries.pop(_stage(card), None)  # another sidecar has done better
        return state.done

    def _audit_again(self, shipment: Shipment, by_content: bool) -> None:
        """Needs no lock, since nothing sends a writer that is done."""
        known_skipped = shipment.state.skipped
        shipment.state.done = self._connected().begin(shipment).audit(by_content)
        self._turns_taken += 1
        self._count_skipped(shipment, known_skipped)
        if not shipment.state.done:
            shipment.save()
            if self._is_sync:  # a sidecar that has the run's lock must look at this writer again
                progress.ask(shipment.folder)

    def _advance(self, shipment: Shipment, hurry: bool) -> bool:
        sink, sending = self._connected(), self._sendings.get(shipment.card.writer)
        if sending is None or sending.shipment is not shipment:
            sending = Sending(sink.begin(shipment), self.destination.is_in_a_store)
            self._sendings[shipment.card.writer] = sending
        known_skipped = shipment.state.skipped
        try:
            more = sending.advance(hurry, by_content=self._is_sync)
        finally:
            self._count_skipped(shipment, known_skipped)
        self._turns_taken += more
        if sending.doubt is not None and not self._is_sync:
            self._doubt_ended_writers(shipment.card.run, sending.doubt)
            sending.doubt = None
        return more

    def _doubt_ended_writers(self, run: str, by_content: bool) -> None:
        """What took a live writer's files from the store may have taken earlier attempts' too."""
        for card in self.cards:
            if card.run == run and card.writer in self.done:
                self.done.remove(card.writer)
                self._doubted[card.writer] = by_content
                self._wake.set()

    def _count_skipped(self, shipment: Shipment, known: int) -> None:
        run = shipment.card.run
        if shipment.state.skipped > known:
            self._skipped += shipment.state.skipped - known
            if run not in self._said_to_lack:
                self._said_to_lack.add(run)
                log.warning("%s lacks part of %s, which has been freed", self.destination, run)

    def _connected(self) -> Sink:
        """Looking for credentials is slow, so it is not done again for each of many runs."""
        if self._mount_guard:
            self._mount_guard.check()
        if self._sink is None:
            last = self._connecting
            is_recent = last is not None and time.monotonic() < last.at + _RECONNECT_SECONDS
            if last and is_recent and not last.error.retryable:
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
