"""One writer's files: its lock, card, tail and sealed segments."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path

from tpuobs.journal import cards
from tpuobs.journal.locks import Lock
from tpuobs.model import layout


class WriterFiles:
    """Writes bytes to a writer's files, and knows nothing of what they mean.

    Only its JournalWriter's thread uses it. The lock is always taken before the card appears,
    so that a live writer never reads as lost. Every failure is an OSError.
    """

    def __init__(self, run_folder: Path, writer: str, encoded_card: bytes) -> None:
        self._folder, self._writer = run_folder, writer
        self._card_path = run_folder / layout.card_path(writer)
        self._tail_path = run_folder / layout.tail_path(writer)
        self._lock_path = run_folder / layout.lock_path(writer)
        self._lock = Lock(self._lock_path)
        self._card: int | None = None
        self._tail: int | None = None
        try:
            self.create(encoded_card)
        except OSError:
            self.close()
            raise

    def create(self, encoded_card: bytes) -> None:
        """Makes the lock, the folders and the card, or makes them again."""
        self._lock.acquire()
        layout.make_folder(self._folder / layout.JOURNAL)
        layout.make_folder(self._card_path.parent)
        layout.replace_file(self._card_path, encoded_card.ljust(cards.RESERVED_BYTES, b"\0"))
        self._close_card()
        self._card = layout.open_shared(self._card_path, os.O_WRONLY)

    def are_in_place(self) -> bool:
        """Writing to a file that has been removed gives no error, so we have to look."""
        in_journal = self._tail_path.parent if self._tail is None else self._tail_path
        return all(map(os.path.exists, (self._card_path, self._lock_path, in_journal)))

    def write_card(self, encoded: bytes, *, is_last: bool = False) -> None:
        if self._card is None:
            raise OSError(errno.EBADF, "The card is not open")
        os.pwrite(self._card, encoded, 0)
        if is_last:
            os.ftruncate(self._card, len(encoded))

    def write_tail(self, data: bytes, offset: int) -> int:
        """Returns how many bytes were written, which may be fewer than all."""
        if self._tail is None:
            self._tail = layout.open_shared(self._tail_path, os.O_WRONLY)
        return os.pwrite(self._tail, data, offset)

    def cut_tail(self, size: int) -> None:
        if self._tail is not None:
            with contextlib.suppress(OSError):  # the next write covers what is left
                os.ftruncate(self._tail, size)

    def replace_tail(self, number: int, sealed: bytes) -> None:
        layout.replace_file(self._folder / layout.sealed_path(self._writer, number), sealed)
        self.remove_tail()

    def remove_tail(self) -> None:
        self._tail_path.unlink(missing_ok=True)
        self._close_tail()

    def _close_tail(self) -> None:
        tail, self._tail = self._tail, None
        if tail is not None:
            os.close(tail)

    def _close_card(self) -> None:
        card, self._card = self._card, None
        if card is not None:
            os.close(card)

    def close(self) -> None:
        try:
            self._close_tail()
            self._close_card()
        finally:
            self._lock.release()
