"""What a folder and a bucket both do to the cards that they list."""

from __future__ import annotations

import sys
from collections.abc import Callable

from tpuobs.journal import cards
from tpuobs.journal.segment import NewerFormatError
from tpuobs.model.formatting import printable
from tpuobs.model.records import Card

_warned: set[tuple[str, str]] = set()


class Listing:
    """One listing of a store's cards. `wanted` is the one run that was asked for, if any.

    Several threads may call `read`, and then one calls `settle`. A run with any card in a newer
    format is left out whole.
    """

    def __init__(self, location: str, wanted: str | None) -> None:
        self._location = location
        self._wanted = wanted
        self._newer: dict[str, NewerFormatError] = {}

    def read(self, run: str, read_card: Callable[[], Card | None]) -> Card | None:
        try:
            return read_card()
        except NewerFormatError as error:
            if run == self._wanted:
                raise NewerFormatError(f"Cannot open {run}. {error}") from None
            self._newer[run] = error
            return None

    def settle(self, found: list[Card | None]) -> list[Card]:
        for run, error in sorted(self._newer.items()):
            if (self._location, run) not in _warned:
                _warned.add((self._location, run))
                print(f"tpuobs: {printable(run)} is left out. {error}", file=sys.stderr)
        kept = [card for card in found if card and card.run not in self._newer]
        live = {card.writer for card in kept if not card.closed}
        for card in kept:
            # A sidecar's card is no heartbeat, so its trainer's stands for it.
            if card.role == "sidecar" and not card.holds_lock and card.serves not in live:
                cards.close_as_lost(card)
        return kept
