"""Makes room in the journal folder, by removing only what a store is verified to hold."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from tpuobs.journal import cards, progress
from tpuobs.model import layout, limits, parsing
from tpuobs.store.base import Store

_FREE_ABOVE = 0.75  # of the cap
_FREE_DOWN_TO = 0.5
_MOST_AT_A_TIME = 200


class Freer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._next_look = 0.0

    def free_segments(self, folder: Path, key: str) -> None:
        cap = parsing.setting("max_journal_size", parsing.size) or limits.JOURNAL_BYTES
        self._free(folder, layout.JOURNAL, cap, _delivered_segments(folder, key))

    def free_traces(self, folder: Path) -> None:
        cap = parsing.setting("max_profile_size", parsing.size) or limits.PROFILE_BYTES
        self._free(folder, layout.PROFILES, cap, self._uploaded_traces(folder))

    def _uploaded_traces(self, folder: Path) -> Iterator[tuple[Path, str]]:
        for trace in folder.glob(f"*/{layout.PROFILES}/*/*{layout.TRACE_SUFFIX}"):
            if (receipt := progress.receipt_path(self._store.location, trace)).exists():
                yield trace, receipt.read_text()

    def _free(self, folder: Path, area: str, cap: int, files: Iterator[tuple[Path, str]]) -> None:
        began = time.monotonic()
        if began < self._next_look:
            return
        used = layout.bytes_used(folder, area)
        self._next_look = began + min(max(2000 * (time.monotonic() - began), 2.0), 60.0)
        if used <= _FREE_ABOVE * cap:
            return
        for file, stored in sorted(files, key=lambda f: f[0].stat().st_mtime)[:_MOST_AT_A_TIME]:
            if used > _FREE_DOWN_TO * cap and self._store.holds(stored, file):
                used -= file.stat().st_size
                file.unlink()
                if area == layout.PROFILES:  # a later capture may take the name
                    progress.receipt_path(self._store.location, file).unlink()


def _delivered_segments(folder: Path, key: str) -> Iterator[tuple[Path, str]]:
    """Those that every destination has had."""
    for run in folder.iterdir():
        for writer in cards.local_writers(run):
            if not (card := cards.read_card(run / layout.card_path(writer))):
                continue
            keys = {key, *progress.awaited(run, card)}
            states = [progress.load(run, k, writer) for k in keys if not k.startswith("profiles-")]
            for number in range(min(state.cursor.segment for state in states)):
                path = layout.sealed_path(writer, number)
                if (run / path).exists():
                    yield run / path, f"{run.name}/{path}"
