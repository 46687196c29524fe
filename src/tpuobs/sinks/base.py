"""What every destination does, and the cursor handling that record-by-record ones share."""

from __future__ import annotations

import abc
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from tpuobs.journal import progress
from tpuobs.journal.follower import Batch, Cursor, Follower
from tpuobs.model.records import Card

Request = TypeVar("Request")


@dataclass
class Shipment:
    """One writer's journal on its way to one destination."""

    folder: Path
    key: str
    card: Card
    state: progress.Progress
    due: float = 0.0
    answering: int = 0  # the asks that came before the batch in flight
    scratch: dict[str, Any] = field(default_factory=dict)  # the sink's own

    def save(self) -> None:
        progress.save(self.folder, self.key, self.card.writer, self.state)


class Sink(abc.ABC):
    rejected = 0  # records that the destination will never take

    @abc.abstractmethod
    def advance(self, shipment: Shipment, hurry: bool) -> bool:
        """Does a bounded amount of work. True if more is waiting. Raises DeliveryError."""

    def still_has(self, folder: Path, card: Card) -> bool:
        """False if what was once sent of this writer has been removed."""
        return True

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

    def advance(self, shipment: Shipment, hurry: bool) -> bool:
        state, scratch = shipment.state, shipment.scratch
        if "requests" not in scratch:
            hurry = hurry or shipment.card.closed
            if not (hurry or state.sending) and time.monotonic() < shipment.due:
                return False
            if not (batch := self._next_batch(shipment, hurry)):
                # The card was read before the journal, so a closed writer has no more to write.
                state.done = shipment.card.closed
                return False
            scratch["requests"] = deque(self.encode(shipment, batch))
            state.sending = batch.end
            shipment.save()
        requests: deque[Request] = scratch["requests"]
        if requests:
            self.send(requests[0])
            requests.popleft()
        if requests or state.sending is None:
            return True
        finished_a_segment = state.sending.segment > state.cursor.segment
        state.cursor, state.sending = state.sending, None
        del scratch["requests"]
        shipment.save()
        shipment.due = (
            0.0 if finished_a_segment else time.monotonic() + self.interval(shipment.card)
        )
        return finished_a_segment or shipment.card.closed

    def _next_batch(self, shipment: Shipment, hurry: bool) -> Batch:
        state = shipment.state
        if "follower" not in shipment.scratch:
            shipment.scratch["follower"] = Follower(shipment.folder, shipment.card.writer)
        follower: Follower = shipment.scratch["follower"]
        follower.cursor = state.cursor
        if state.sending and (again := follower.peek(state.sending)):
            return again
        batch = follower.peek()
        if hurry or not batch or batch.end.segment > batch.start.segment:
            return batch
        return follower.peek(self.cut(shipment.card, batch))
