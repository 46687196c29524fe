"""The libtpu log records that the sidecars kept with a run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from tpuobs.reading.history import History

LEVELS = ("info", "warning", "error", "fatal")


class LogReader:
    """Each call returns the matching records that no earlier call returned, in order of time."""

    def __init__(
        self, host: str | None = None, level: str = "info", pattern: re.Pattern[str] | None = None
    ) -> None:
        self._host, self._pattern = host, pattern
        self._levels = LEVELS[LEVELS.index(level) :]
        self._returned: dict[str, int] = {}

    def read(self, history: History) -> list[dict[str, Any]]:
        return sorted(self._unread(history), key=lambda record: record["time"])

    def _unread(self, history: History) -> Iterator[dict[str, Any]]:
        for journal in history.journals(role="sidecar"):
            card, notes = journal.card, list(journal.notes_of("log"))
            start = self._returned.get(card.writer, 0)
            self._returned[card.writer] = max(start, len(notes))
            for note in notes[start:] if self._host in (None, card.host) else ():
                text = f"{note['source']} {note['message']}"
                if note["level"] in self._levels and (
                    not self._pattern or self._pattern.search(text)
                ):
                    fields = {key: note[key] for key in ("time", "level", "source", "message")}
                    yield {"host": card.host, "attempt": journal.attempt} | fields
