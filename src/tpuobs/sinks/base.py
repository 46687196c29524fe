"""What every destination does, and the cursor handling that record-by-record ones share."""

from __future__ import annotations

import abc
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from tpuobs.journal import progress
from tpuobs.journal.follower import Batch, Cursor, Follower
from tpuobs.model.records import Card

Request = TypeVar("Request")


@dataclass
class Shipment:
    """One writer's journal on its way to one destination. `card` is kept up to date."""

    folder: Path
    key: str
    card: Card
    state: progress.Progress

    def save(self) -> None:
        progress.save(self.folder, self.key, self.card.writer, self.state)


class Transfer(abc.ABC):
    """A sink's work on one shipment, and whatever it remembers between turns.

    Only the route's thread uses it. It may be thrown away at any moment, so whatever must last
    goes in the shipment's state. Both methods raise DeliveryError, and can then be called again.
    """

    def __init__(self, shipment: Shipment) -> None:
        self.shipment = shipment

    @abc.abstractmethod
    def advance(self, hurry: bool) -> bool:
        """Does a bounded amount of work. True if more is waiting."""

    def audit(self, by_content: bool) -> bool:
        """Whether a store still has what it was sent. If not, `advance` will send that again.

        It compares names and sizes, and with `by_content` checksums too. It may change the
        shipment's state, but does not save it, and writes no data to the store.
        """
        return True


class Sink(abc.ABC):
    """The connection to one destination, which all its shipments share on the route's thread."""

    rejected = 0  # records that the destination will never take
    steps = 0  # rises during a long turn, to show that the destination is answering

    @abc.abstractmethod
    def begin(self, shipment: Shipment) -> Transfer: ...

    def probe(self) -> None:  # noqa: B027
        """Raises DeliveryError if the destination would not take data. Leaves nothing there."""

    def tend(self, folder: Path, live_runs: list[str]) -> None:  # noqa: B027
        """Work that belongs to no one writer."""


class StreamSink(Sink, Generic[Request]):
    """Sends each record at least once, in batches that are the same if they are sent again."""

    @abc.abstractmethod
    def encode(self, shipment: Shipment, batch: Batch) -> list[Request]: ...

    @abc.abstractmethod
    def send(self, request: Request) -> None: ...

    def interval(self, card: Card) -> float:
        return 2.0

    def cut(self, card: Card, batch: Batch) -> Cursor:
        """Where to end a batch, for a sink that would rather wait for the rest of a step."""
        return batch.end

    def begin(self, shipment: Shipment) -> Transfer:
        return Stream(self, shipment)


class Stream(Transfer, Generic[Request]):
    """Takes a batch from the journal, and sends one of its requests each turn.

    The batch's end is saved before its first request goes, and the cursor moves only after its
    last. Segments that were freed before their turn came are counted in the state's `skipped`.
    """

    def __init__(self, sink: StreamSink[Request], shipment: Shipment) -> None:
        super().__init__(shipment)
        self._sink = sink
        self._follower = Follower(shipment.folder, shipment.card.writer)
        self._requests: deque[Request] | None = None  # None between batches
        self._skipping = 0  # segments that the batch in flight steps over
        self._due = 0.0

    def advance(self, hurry: bool) -> bool:
        shipment, state = self.shipment, self.shipment.state
        if self._requests is None:
            hurry = hurry or shipment.card.closed
            if not (hurry or state.sending) and time.monotonic() < self._due:
                return False
            batch = self._next_batch(hurry)
            if not batch:
                # The card was read before the journal, so a closed writer has no more to write.
                if shipment.card.closed:
                    self._finish()
                return False
            self._requests = deque(self._sink.encode(shipment, batch))
            self._skipping, state.sending = batch.skipped, batch.end
            shipment.save()
        if self._requests:
            self._sink.send(self._requests[0])
            self._requests.popleft()
        if self._requests or state.sending is None:
            return True
        finished_a_segment = state.sending.segment > state.cursor.segment
        state.cursor, state.sending = state.sending, None
        state.skipped += self._skipping
        self._requests = None
        shipment.save()
        if finished_a_segment:
            self._due = 0.0
            return True
        self._due = time.monotonic() + self._sink.interval(shipment.card)
        return shipment.card.closed

    def rewind(self, segment: int) -> None:
        """Sends everything again from the start of that segment."""
        self.shipment.state.cursor, self.shipment.state.sending = Cursor(segment), None
        self._requests, self._due = None, 0.0

    def _next_batch(self, hurry: bool) -> Batch:
        state, follower = self.shipment.state, self._follower
        follower.cursor = state.cursor
        if state.sending:
            again = follower.peek(state.sending)
            if again:
                return again
        batch = follower.peek()
        if hurry or not batch or batch.end.segment > batch.start.segment:
            return batch
        return follower.peek(self._sink.cut(self.shipment.card, batch))

    def _finish(self) -> None:
        """The follower cannot see that a journal's last segments were freed, but a cursor can."""
        state = self.shipment.state
        end = progress.segments_sent(self.shipment.folder, self.shipment.card.writer)
        if end > state.cursor.segment:
            state.skipped += end - state.cursor.segment
            state.cursor = Cursor(end)
        state.sending, state.done = None, True
