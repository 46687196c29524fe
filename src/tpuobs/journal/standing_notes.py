"""The notes that describe a whole run, kept so that they can be written again."""

from __future__ import annotations

import copy
from typing import Any

from tpuobs.model import records
from tpuobs.model.records import Note

KINDS = ("config", "environment")


class StandingNotes:
    """One note of each kind, merged as readers merge them, so repeated calls take no more room.

    Only its JournalWriter's thread uses it.
    """

    def __init__(self) -> None:
        self._merged: dict[str, Note] = {}

    def take(self, note: Note) -> None:
        kind = note["kind"]
        if kind not in KINDS:
            return
        values = copy.deepcopy(note["values"])
        if not isinstance(values, dict):
            values = {kind: values}
        if kind in self._merged:
            values = _merge(self._merged[kind]["values"], values)
        self._merged[kind] = records.values_note(kind, note["time"], values)

    def notes(self) -> list[Note]:
        return list(self._merged.values())


def _merge(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    for key, value in later.items():
        earlier[key] = _merge(earlier.get(key), value)
    return earlier
