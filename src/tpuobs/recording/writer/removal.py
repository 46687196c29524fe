"""Counts what was lost when the run's folder was removed under the trainer."""

from __future__ import annotations

import contextlib
import time

from tpuobs.journal import progress
from tpuobs.journal.writer import JournalWriter
from tpuobs.model import layout, records
from tpuobs.recording.errors import InternalErrors

_LOOK_SECONDS = 1.0
_STORE_CURSORS = "store-"


class RemovalCounter:
    """Counts the values and events of each sealed segment that is neither here nor in a store.

    Only the writer thread uses it. No segment is counted twice. The sidecar's cursors vanish
    with the folder, so they are read beforehand, once a second.
    """

    def __init__(self, journal: JournalWriter, errors: InternalErrors) -> None:
        self._journal, self._errors = journal, errors
        self._stored = 0  # segments before this one are in a store
        self._counted: set[int] = set()
        self._next_look = 0.0

    def look(self, *, at_once: bool = False) -> None:
        """After a removal it keeps looking, since files go one by one while we write ours again."""
        if not at_once and time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        with contextlib.suppress(OSError):  # the next flush restores the folder, or reports it
            # In this order, since a segment is freed only after the cursor has passed it.
            absent = self._absent_segments()
            self._read_cursors()
            if self._journal.was_removed:
                self._report({number for number in absent if number >= self._stored})

    def _absent_segments(self) -> set[int]:
        journal = self._journal
        if not journal.was_removed:
            return set()
        present = layout.sealed_numbers(journal.folder, journal.card.writer)
        return set(range(len(journal.sealed_records))).difference(present, self._counted)

    def _read_cursors(self) -> None:
        folder, card = self._journal.folder, self._journal.card
        if self._stored == len(self._journal.sealed_records):
            return
        for key in progress.awaited(folder, card):
            if key.startswith(_STORE_CURSORS):
                cursor = progress.load(folder, key, card.writer).cursor
                self._stored = max(self._stored, cursor.segment)

    def _report(self, lost: set[int]) -> None:
        self._counted |= lost
        removed = f"files of this run were removed from {self._journal.folder}"
        if count := sum(self._journal.sealed_records[number] for number in lost):
            message = f"{removed}, and {count:,} values and events are lost. Recording goes on."
            self._errors.drop(records.FOLDER_REMOVED, message, count, key=max(lost))
        elif not self._counted:
            self._errors.warn(records.FOLDER_REMOVED, f"{removed}. Recording goes on.")
