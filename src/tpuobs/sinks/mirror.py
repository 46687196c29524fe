"""Copies journals and cards to a store, and brings capture requests back."""

from __future__ import annotations

import os
import time
from pathlib import Path

from tpuobs.journal import cards, frames, progress
from tpuobs.journal.follower import Cursor
from tpuobs.model import layout
from tpuobs.model.errors import DeliveryError
from tpuobs.model.records import Card
from tpuobs.model.sidecar_options import Options
from tpuobs.sinks.base import Shipment, Sink
from tpuobs.sinks.freeing import Freer
from tpuobs.store import store_at
from tpuobs.store.base import Store

UPLOAD_SECONDS = 20.0
REQUEST_POLL_SECONDS = 5.0

_SEGMENTS_AT_A_TIME = 8
# GCS allows about one change a second to an object.
_SOONEST_SECONDS = 1.5


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _stored_card(card: Card) -> str:
    return f"{card.run}/{layout.card_path(card.writer)}"


class Mirror(Sink):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._freer = Freer(store)
        self._next_request_poll = 0.0

    def advance(self, shipment: Shipment, hurry: bool) -> bool:
        card, scratch, now = shipment.card, shipment.scratch, time.monotonic()
        news = (card.status, card.captures, card.alerts, card.last_step is None, card.rank)
        has_news = news != scratch.get("news") and now >= scratch.get("soonest", 0.0)
        if not (hurry or card.closed or has_news or now >= shipment.due):
            return False
        # The tail is read first, since it may be sealed at any moment.
        tail = _read(shipment.folder / layout.tail_path(card.writer))
        if self._send_sealed(shipment):
            return True
        if tail and not card.closed:  # a frame that is still arriving would later read as torn
            tail = tail[: frames.scan(tail).end]
        stored_tail = f"{card.run}/{layout.tail_path(card.writer)}"
        if tail and hash(tail) != scratch.get("tail"):
            self._store.write(stored_tail, tail)
            scratch["tail"] = hash(tail)
        elif tail is None and card.closed:
            self._store.delete(stored_tail)
        # The card goes last, so that a run never reads as ended while data is missing. A
        # trainer's goes even if unchanged: its age is the heartbeat.
        if card.role == "trainer" or card.closed or news != scratch.get("news"):
            self._store.write(_stored_card(card), cards.encode_card(card))
        scratch |= {"news": news, "soonest": time.monotonic() + _SOONEST_SECONDS}
        shipment.due = now + UPLOAD_SECONDS
        shipment.state.done = card.closed
        return False

    def _send_sealed(self, shipment: Shipment) -> bool:
        card, state = shipment.card, shipment.state
        sealed = layout.sealed_numbers(shipment.folder, card.writer)
        unsent = [number for number in sealed if number >= state.cursor.segment]
        for number in unsent[:_SEGMENTS_AT_A_TIME]:
            path = layout.sealed_path(card.writer, number)
            if not self._store.add(f"{card.run}/{path}", shipment.folder / path):
                message = f"{self._store.location}/{card.run}/{path} differs from ours. Remove it."
                raise DeliveryError(message, retryable=False)
            state.cursor = Cursor(number + 1)
            shipment.save()
        return len(unsent) > _SEGMENTS_AT_A_TIME

    def still_has(self, folder: Path, card: Card) -> bool:
        return self._store.read(_stored_card(card)) is not None

    def probe(self) -> None:
        path = f".check-{os.urandom(4).hex()}"
        self._store.write(path, b"tpuobs check")
        self._store.delete(path)

    def tend(self, folder: Path, live_runs: list[str]) -> None:
        self._freer.free_segments(folder, progress.key("store", self._store.location))
        if time.monotonic() < self._next_request_poll:
            return
        self._next_request_poll = time.monotonic() + REQUEST_POLL_SECONDS
        for run in live_runs:
            stored = self._store.read(f"{run}/{layout.REQUESTS}")
            relayed = folder / run / layout.RELAYED_REQUESTS
            if stored and stored != _read(relayed):
                layout.replace_file(relayed, stored[: layout.LARGEST_REQUESTS])


def create(store: str, options: Options) -> Mirror:
    return Mirror(store_at(store))
