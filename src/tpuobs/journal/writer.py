"""Appends to one writer's journal. One thread uses it."""

from __future__ import annotations

import contextlib
import os
from array import array
from collections.abc import Iterable
from pathlib import Path

from tpuobs.journal import cards, segment
from tpuobs.journal.locks import Lock
from tpuobs.model import layout
from tpuobs.model.records import Card, Columns, Note, Table

SEGMENT_BYTES = 1 << 20


def new_writer_id() -> str:
    return os.urandom(8).hex()


class JournalWriter:
    """Holds rows and notes until `flush`. If that fails, they stay for the next."""

    def __init__(self, run_folder: Path, card: Card, segment_bytes: int = SEGMENT_BYTES) -> None:
        self.card = card
        self.growth = 0  # bytes added to the disk so far
        self._folder = run_folder
        self._segment_bytes = segment_bytes
        self._tables: dict[Columns, Table] = {}
        self._notes: list[bytes] = []
        self._stamps: list[bytes] = []
        self._tail: int | None = None
        self._written = segment.Segment(number=0)
        self._table_ids: dict[Columns, int] = {}
        self._lock = Lock(run_folder / layout.lock_path(card.writer))
        self._lock.acquire()
        try:
            layout.make_folder(run_folder / layout.JOURNAL)
            path = layout.make_folder(run_folder / layout.WRITERS) / f"{card.writer}.card"
            layout.replace_file(path, cards.encode_card(card).ljust(cards.RESERVED_BYTES, b"\0"))
            self._card_file = layout.open_shared(path, os.O_WRONLY)
        except OSError:
            self._lock.release()
            raise

    def cells(self, columns: Columns) -> array[float]:
        """Where to append whole rows of that table, until the next `flush` or `discard`."""
        table = self._tables.get(columns)
        if table is None:
            table = self._tables[columns] = Table(columns)
        return table.cells

    def add_row(self, columns: Columns, step: float, time: float, values: Iterable[float]) -> None:
        self.cells(columns).fromlist([step, time, *values])

    def add_note(self, note: Note) -> None:
        self._notes.append(segment.encode_note(note))

    def add_stamps(self, lines: bytes) -> None:
        self._stamps.append(segment.encode_stamps(lines))

    @property
    def held_bytes(self) -> int:
        rows = sum(8 * len(table.cells) for table in self._tables.values())
        return rows + sum(map(len, self._notes + self._stamps))

    def discard(self, *, notes: bool) -> int:
        """Gives up the rows that are held, and the notes if asked. Returns how many were lost."""
        lost = sum(len(table) * len(table.columns) for table in self._tables.values())
        self._tables, self._stamps = {}, []
        if notes:
            lost += len(self._notes)
            self._notes = []
        return lost

    def flush(self) -> None:
        if not (self._tables or self._notes or self._stamps):
            return
        parts = [] if self._written.size else [segment.encode_header(self._number)]
        new_ids: dict[Columns, int] = {}
        for columns, table in self._tables.items():
            table_id = self._table_ids.get(columns)
            if table_id is None:
                table_id = new_ids[columns] = len(self._table_ids) + len(new_ids)
                parts.append(segment.encode_definition(table_id, columns))
            parts.append(segment.encode_rows(table_id, table))
        self._append(b"".join(parts + self._stamps + self._notes))
        self._table_ids |= new_ids
        self._tables, self._notes, self._stamps = {}, [], []
        if self._written.size >= self._segment_bytes:
            self._seal()

    @property
    def _number(self) -> int:
        return self._written.number or 0

    def _append(self, data: bytes) -> None:
        if self._tail is None:
            path = self._folder / layout.tail_path(self.card.writer)
            self._tail = layout.open_shared(path, os.O_WRONLY)
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self._tail, data[done:], self._written.size + done)
        except OSError:
            self._keep_unwritten(data[:done])
            raise
        self._written.feed(data)
        self.growth += len(data)

    def _keep_unwritten(self, landed: bytes) -> None:
        """Whole frames of a failed write stay, since a follower may have read them."""
        rows_before = {i: len(table) for i, table in self._written.tables.items()}
        notes_before, size_before = len(self._written.notes), self._written.size
        stamps_before = len(self._written.stamp_frames)
        self._written.feed(landed)
        del self._stamps[: len(self._written.stamp_frames) - stamps_before]
        self.growth += self._written.size - size_before
        for table_id, written in self._written.tables.items():
            self._table_ids[written.columns] = table_id
            if held := self._tables.get(written.columns):
                del held.cells[: (len(written) - rows_before.get(table_id, 0)) * held.width]
        del self._notes[: len(self._written.notes) - notes_before]
        with contextlib.suppress(OSError):
            os.ftruncate(self._tail or -1, self._written.size)

    def _seal(self) -> None:
        sealed = self._written.sealed()
        writer = self.card.writer
        layout.replace_file(self._folder / layout.sealed_path(writer, self._number), sealed)
        (self._folder / layout.tail_path(writer)).unlink(missing_ok=True)
        self._close_tail()
        self.growth += len(sealed) - self._written.size
        self._written, self._table_ids = segment.Segment(number=self._number + 1), {}

    def _close_tail(self) -> None:
        if self._tail is not None:
            os.close(self._tail)
            self._tail = None

    def write_card(self) -> int:
        encoded = cards.encode_card(self.card)
        os.pwrite(self._card_file, encoded, 0)
        return len(encoded)

    def close(self) -> None:
        """Seals what has been flushed, writes the card's last word and frees the lock."""
        try:
            if self._written.size:
                with contextlib.suppress(OSError):  # the tail stays, and is as readable
                    self._seal()
            self.card.closed = True
            os.ftruncate(self._card_file, self.write_card())
        finally:
            self._close_tail()
            os.close(self._card_file)
            self._lock.release()
