"""Writes the host's readings and libtpu's logs into the journal of each live run."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections import Counter, deque
from pathlib import Path

from tpuobs.journal.writer import JournalWriter, new_writer_id
from tpuobs.model import layout, limits, records
from tpuobs.model.records import Card, Column, Note
from tpuobs.model.settings import journal_cap
from tpuobs.sidecar.polling import Result
from tpuobs.sidecar.watcher import Runs, live_trainers

# The copy of libtpu's logs that goes with a run, from each host and attempt.
INFO_LOG_BYTES = 32 * limits.MIB
ALL_LOG_BYTES = 48 * limits.MIB

_RECENT_NOTES = 5000
_JUST_ENDED_SECONDS = 60.0


class HostJournal:
    """This sidecar's own journal within one run, for as long as one trainer lives.

    Only the main thread uses it. Its card names the trainer's destinations, so both journals go to
    the same places, and its copy of libtpu's logs never grows far past ALL_LOG_BYTES.
    """

    def __init__(self, folder: Path, trainer: Card) -> None:
        self.trainer = trainer
        now = time.time()
        card = Card(new_writer_id(), trainer.run, role="sidecar", serves=trainer.writer)
        copied = ("name", "host", "rank", "slice", "worker", "store", "export", "project")
        card = dataclasses.replace(card, **{name: getattr(trainer, name) for name in copied})
        card.pid, card.started, card.opened, card.seen = os.getpid(), now, now, now
        self.writer = JournalWriter(folder / trainer.run, card)
        self._log_bytes = 0

    def add_readings(self, result: Result) -> None:
        kept = [s for s in result.poll.samples if s.metric.journal and not s.buckets]
        columns = tuple(
            Column(
                s.metric.journal or "", tuple(sorted(zip(s.metric.labels, s.labels, strict=True)))
            )
            for s in kept
        )
        step = records.NO_STEP if self.trainer.last_step is None else self.trainer.last_step
        if kept:
            self.writer.add_row(columns, step, result.time, (sample.value for sample in kept))

    def add_note(self, note: Note) -> bool:
        """False if it was left out."""
        if note["time"] < self.trainer.started - 1:
            return True
        if note["kind"] == "event":
            self.writer.add_note(note | {"step": self.trainer.last_step})
            return True
        if self._log_bytes > (INFO_LOG_BYTES if note["level"] == "info" else ALL_LOG_BYTES):
            return False
        was_below = self._log_bytes <= INFO_LOG_BYTES
        self._log_bytes += len(note["message"]) + 100
        self.writer.add_note(note)
        if was_below and self._log_bytes > INFO_LOG_BYTES:
            message = "The copy of this log has reached its cap, and now keeps only warnings."
            self.writer.add_note(
                note | {"level": "warning", "source": "tpuobs", "message": message}
            )
        return True

    def close(self) -> None:
        self.writer.card.status, self.writer.card.seen = "finished", time.time()
        with contextlib.suppress(OSError):
            self.writer.flush()
        with contextlib.suppress(OSError):
            self.writer.close()


class Readings:
    """Keeps one HostJournal open for each run that has a live trainer on this host.

    Only the main thread changes it. Whatever it cannot write is counted in `dropped`.
    """

    def __init__(self, folder: Path) -> None:
        self.dropped: Counter[str] = Counter()
        self.journals: dict[str, HostJournal] = {}
        self._folder = folder
        self._cap = journal_cap()
        self._measured = (-60.0, 0)
        # libtpu starts, and often fails, before the run opens.
        self._recent: deque[Note] = deque(maxlen=_RECENT_NOTES)
        self._latest: dict[str, Result] = {}
        self._served: set[str] = set()

    def is_ending(self, runs: Runs) -> bool:
        """Whether a trainer has gone whose last log lines should be fetched now."""
        live = {card.writer for cards in runs.values() for card in live_trainers(cards)}
        gone = any(journal.trainer.writer not in live for journal in self.journals.values())
        return gone or bool(self._missed(runs))

    def update(self, runs: Runs, results: list[Result]) -> None:
        for result in results:
            self._recent.extend(result.poll.notes)
            self._latest[result.collector] = result
            for journal in self.journals.values():
                self._add(journal, result.poll.notes, [result])
        for run, journal in list(self.journals.items()):
            live = [
                c for c in live_trainers(runs.get(run, [])) if c.writer == journal.trainer.writer
            ]
            if live:
                journal.trainer = live[0]
                self._flush(journal)
            else:
                self.journals.pop(run).close()
                self._forget_notes_if_idle()
        for card in self._missed(runs):
            self._served.add(card.writer)
            if any(card.started - 1 <= note["time"] <= card.seen + 5 for note in self._recent):
                self._open(card, [])
        for run, cards in runs.items():
            trainers = live_trainers(cards)
            if trainers and run not in self.journals:
                self._open(min(trainers, key=lambda card: card.rank), list(self._latest.values()))
        self._served &= {card.writer for cards in runs.values() for card in cards[-1000:]}

    def _forget_notes_if_idle(self) -> None:
        """They are in a journal now, and another rank of that run must not copy them again."""
        if not self.journals:
            self._recent.clear()

    def _missed(self, runs: Runs) -> list[Card]:
        """Trainers that ended before we saw them alive."""
        horizon = time.time() - _JUST_ENDED_SECONDS
        return [
            cards[0]
            for run, cards in runs.items()
            if cards[0].seen > horizon
            and cards[0].writer not in self._served
            and run not in self.journals
            and all(card.closed and card.role == "trainer" for card in cards)
        ]

    def _open(self, trainer: Card, results: list[Result]) -> None:
        try:
            journal = self.journals[trainer.run] = HostJournal(self._folder, trainer)
        except OSError:
            self.dropped["disk_error"] += 1
            return
        self._add(journal, list(self._recent), [r for r in results if r.time >= trainer.started])

    def _add(self, journal: HostJournal, notes: list[Note], results: list[Result]) -> None:
        for result in results:
            journal.add_readings(result)
        if left_out := sum(not journal.add_note(note) for note in notes):
            self.dropped["driver_log_cap"] += left_out

    def _flush(self, journal: HostJournal) -> None:
        writer, card = journal.writer, journal.writer.card
        if not writer.held_bytes and card.rank == journal.trainer.rank:
            return
        if time.monotonic() - self._measured[0] > 60:
            self._measured = (time.monotonic(), layout.bytes_used(self._folder, layout.JOURNAL))
        if self._measured[1] >= self._cap:
            self.dropped["journal_cap"] += writer.discard(notes=True)
        card.rank, card.seen = journal.trainer.rank, time.time()
        try:
            writer.flush()
            writer.write_card()
        except OSError:
            self.dropped["disk_error"] += writer.discard(notes=True)

    def close(self) -> None:
        while self.journals:
            self.journals.popitem()[1].close()
