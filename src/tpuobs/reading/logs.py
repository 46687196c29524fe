"""The libtpu log records that the sidecars kept with a run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TypedDict

from tpuobs.reading.history import History

LEVELS = ("info", "warning", "error", "fatal")


class LogRecord(TypedDict):
    host: str
    attempt: int
    time: float
    level: str
    source: str
    message: str


class LogReader:
    """Each call returns the matching records that no earlier call returned, in order of time."""

    def __init__(
        self, host: str | None = None, level: str = "info", pattern: re.Pattern[str] | None = None
    ) -> None:
        self._host, self._pattern = host, pattern
        self._levels = LEVELS[LEVELS.index(level) :]
        self._returned: dict[str, int] = {}

    def read(self, history: History) -> list[LogRecord]:
        return sorted(self._unread(history), key=lambda record: record["time"])

    def _unread(self, history: History) -> Iterator[LogRecord]:
        for journal in history.journals(role="sidecar"):
            card, notes = journal.card, list(journal.notes_of("log"))
            start = self._returned.get(card.writer, 0)
            self._returned[card.writer] = max(start, len(notes))
            if self._host not in (None, card.host):
                continue
            for note in notes[start:]:
                text = f"{note['source']} {note['message']}"
                matches = self._pattern is None or self._pattern.search(text)
                if matches and note["level"] in self._levels:
                    yield LogRecord(
                        host=card.host,
                        attempt=journal.attempt,
                        time=note["time"],
                        level=note["level"],
                        source=note["source"],
                        message=note["message"],
                    )
