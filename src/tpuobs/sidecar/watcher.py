"""Keeps the cards of a journal folder up to date, without rereading runs that have ended."""

from __future__ import annotations

import logging
import os
import time
from pathlib import Path

from tpuobs.journal import cards
from tpuobs.journal.segment import NewerFormatError
from tpuobs.model import layout
from tpuobs.model.records import Card

log = logging.getLogger(__name__)

Runs = dict[str, list[Card]]


class Watcher:
    """The cards of every run in a journal folder.

    One thread calls `refresh`. A closed card is never read again, and a card that has been handed
    out is replaced rather than updated, so other threads may keep it.
    """

    def __init__(self, folder: Path) -> None:
        self.runs: Runs = {}  # replaced whole, so that other threads may read it
        self._folder = folder
        self._changed: dict[str, float] = {}
        self._next_full_look = 0.0
        self._ended: dict[str, float] = {}  # writers seen to close, by the monotonic clock

    def refresh(self, always: str | None = None) -> Runs:
        began = time.monotonic()
        in_full = began >= self._next_full_look
        try:
            names = os.listdir(self._folder) if in_full else list(self.runs)
        except FileNotFoundError:
            names = []
        runs: Runs = {}
        for run in names:
            known = self.runs.get(run, [])
            is_live = run == always or not all(card.closed for card in known)
            found = self._read(run, known) if in_full or is_live else known
            if found:
                runs[run] = found
        if in_full:  # a folder of many old runs is looked through less often
            self._next_full_look = began + min(300 * (time.monotonic() - began), 5.0)
            self._changed = {run: self._changed[run] for run in names if run in self._changed}
            present = {card.writer for found in runs.values() for card in found}
            self._ended = {w: at for w, at in self._ended.items() if w in present}
        self.runs = runs
        return runs

    def seconds_since_end(self, card: Card) -> float:
        """0 for a live writer. A card's own times miss any step that the wall clock has taken."""
        if not card.closed:
            return 0.0
        if card.writer in self._ended:
            return time.monotonic() - self._ended[card.writer]
        return time.time() - card.seen

    def _read(self, run: str, known: list[Card]) -> list[Card]:
        folder = self._folder / run
        try:
            changed = os.stat(f"{folder}/{layout.WRITERS}").st_mtime
        except OSError:
            return []
        # A folder's time is coarse, so a recent one proves nothing.
        if changed == self._changed.get(run) and time.time() - changed > 2:
            writers = [card.writer for card in known]
        else:
            writers = cards.local_writers(folder)
        by_writer, found = {card.writer: card for card in known}, []
        for writer in writers:
            card = by_writer.get(writer)
            try:
                if card is None or not card.closed:
                    card = cards.read_local_card(folder, writer) or card
            except NewerFormatError as error:
                log.warning("%s is left alone. %s", run, error)
            if card:
                card.run = run
                if card.closed and writer in by_writer and not by_writer[writer].closed:
                    self._ended[writer] = time.monotonic()
                found.append(card)
        self._changed[run] = changed if time.time() - changed > 2 else 0.0
        return found


def live_trainers(run_cards: list[Card]) -> list[Card]:
    return [card for card in run_cards if card.role == "trainer" and not card.closed]
