"""Removes a run from a store."""

from __future__ import annotations

from tpuobs.reading.captures import captures
from tpuobs.reading.history import History
from tpuobs.reading.listing import StoredRun, summarise
from tpuobs.store.base import Store


def remove(store: Store, run: StoredRun) -> None:
    """Runs such as `name` and `name~2` share a folder, and only this one's files go."""
    if len(summarise(store.cards(run._folder))) == 1:
        store.delete_run(run._folder)
        return
    writers = [card.writer for a in run._attempts for card in a.trainers + a.sidecars]
    traces = [path for capture in captures(History(store, run)) for path in capture.paths]
    own = [e.path for e in store.entries(run._folder) if any(w in e.path for w in writers)]
    # The cards go last, so that a removal that is cut short can be run again.
    for path in traces + sorted(own, key=lambda path: path.endswith(".card")):
        store.delete(path)
