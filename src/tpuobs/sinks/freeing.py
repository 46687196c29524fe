"""Makes room in the journal folder, by removing only what a store is verified to hold."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tpuobs.journal import cards, progress
from tpuobs.model import layout
from tpuobs.model.destinations import PROFILES, STORE, Destination, destinations, sink_of
from tpuobs.model.records import Card
from tpuobs.model.settings import journal_cap, profile_cap
from tpuobs.store.base import Store

_FREE_ABOVE = 0.75  # of the cap
_FREE_DOWN_TO = 0.5
# Freeing shares its thread with the heartbeat.
_LONGEST_TURN = 5.0
# Measuring the folder takes at most one part in this many of the time, within those pauses.
_REST_FACTOR = 2000
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0
# How long to pass over a file that the store did not hold, as after `tpuobs rm`.
_DOUBT_SECONDS = 600.0


class _Candidate(NamedTuple):
    """A file that the run's store was sent. They are freed in the order in which they sort."""

    is_awaited: bool  # some other destination has yet to have it
    modified: float
    size: int
    file: Path
    stored: str


def _candidate(file: Path, stored: str, is_awaited: bool = False) -> _Candidate:
    stat = file.stat()
    return _Candidate(is_awaited, stat.st_mtime, stat.st_size, file, stored)


def _cards(run: Path) -> list[Card]:
    found = (cards.read_card(run / layout.card_path(w)) for w in cards.local_writers(run))
    return [card for card in found if card]


def _own_stores(run: Path, card: Card) -> list[Destination]:
    return [found for found in destinations(card, run.parent) if found.sink == STORE]


class Freer:
    """Frees one kind of file for one store, on that store's route's thread.

    A file goes only if this store holds it at that moment, and the store that its run names has
    been sent it. Any other destination is waited for only while the folder has room.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._next_look = 0.0
        self._doubted: dict[Path, float] = {}  # until when

    def free_segments(self, folder: Path) -> None:
        self._free(folder, layout.JOURNAL, journal_cap(), self._delivered_segments(folder))

    def free_traces(self, folder: Path) -> None:
        self._free(folder, layout.PROFILES, profile_cap(), self._uploaded_traces(folder))

    def _delivered_segments(self, folder: Path) -> Iterator[_Candidate]:
        own_key = Destination(STORE, self._store.location).key
        for run in folder.iterdir():
            for card in _cards(run):
                states = progress.states(run, card)
                sent = {k: s.cursor.segment for k, s in states.items() if sink_of(k) != PROFILES}
                stores = [own_key, *(store.key for store in _own_stores(run, card))]
                in_the_stores = min(sent.get(key, 0) for key in stores)
                everywhere = min(sent.values(), default=0)
                for number in range(in_the_stores):
                    path = layout.sealed_path(card.writer, number)
                    with contextlib.suppress(FileNotFoundError):  # freed already
                        yield _candidate(run / path, f"{run.name}/{path}", number >= everywhere)

    def _uploaded_traces(self, folder: Path) -> Iterator[_Candidate]:
        for run in folder.iterdir():
            stores = {str(store) for card in _cards(run) for store in _own_stores(run, card)}
            for trace in run.glob(f"{layout.PROFILES}/*/*{layout.TRACE_SUFFIX}"):
                if all(progress.receipt_path(store, trace).exists() for store in stores):
                    with contextlib.suppress(FileNotFoundError):  # not in this store yet
                        receipt = progress.receipt_path(self._store.location, trace)
                        yield _candidate(trace, receipt.read_text())

    def _free(self, folder: Path, area: str, cap: int, candidates: Iterator[_Candidate]) -> None:
        began = time.monotonic()
        if began < self._next_look:
            return
        used = layout.bytes_used(folder, area)
        pause = _REST_FACTOR * (time.monotonic() - began)
        if used > _FREE_DOWN_TO * cap:  # the cap is near, and a late look could cost data
            pause /= 10
        self._next_look = began + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if used <= _FREE_ABOVE * cap:
            return
        self._doubted = {file: until for file, until in self._doubted.items() if until > began}
        ordered = sorted(found for found in candidates if found.file not in self._doubted)
        deadline = time.monotonic() + _LONGEST_TURN
        for candidate in ordered:
            # A destination that is behind loses no more than it must.
            enough = _FREE_ABOVE if candidate.is_awaited else _FREE_DOWN_TO
            if used <= enough * cap or time.monotonic() > deadline:
                break
            if not self._store.holds(candidate.stored, candidate.file):
                self._doubted[candidate.file] = began + _DOUBT_SECONDS
                continue
            used -= candidate.size
            candidate.file.unlink(missing_ok=True)
            if area == layout.PROFILES:
                progress.forget_receipts(candidate.file)  # a later capture may take the name
