"""Brings a run's files from its nodes to the driver, where there is no store to meet in."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from tpuobs.journal import cards
from tpuobs.model import layout, limits
from tpuobs.model.settings import Settings
from tpuobs.ray._slices import import_ray
from tpuobs.recording.errors import say
from tpuobs.store.base import Entry
from tpuobs.store.folder import FolderStore

_CHUNK_BYTES = 32 * limits.MIB
_PATIENCE = 60.0


class NodeFolder:
    """An actor on a worker's node. It outlives the worker, so a killed one's journal comes too."""

    def __init__(self, folder: str | None) -> None:
        self._store = FolderStore(str(Settings.resolve({"dir": folder}).dir))

    def listing(self, run: str) -> tuple[dict[str, bytes], list[Entry]]:
        found = {card.writer: cards.encode_card(card) for card in self._store.cards(run)}
        return found, [
            e for e in self._store.entries(run) if not e.path.endswith(layout.CARD_SUFFIX)
        ]

    def read(self, path: str, offset: int) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), (self._store.root / path).open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)
        return None


class JournalFetcher:
    """Copies a run's files from each node that it has visited into the driver's folder.

    The launching thread calls `visit` and `close`, and one thread at a time calls `fetch`. A file
    appears whole, and a writer's card is copied after its data.
    """

    def __init__(self, run: str, folder: Path, workers_folder: str | None) -> None:
        self._run, self._folder, self._workers_folder = run, folder, workers_folder
        self._nodes: dict[str, Any] = {}
        self._fetched: dict[tuple[str, str], Entry] = {}  # by node and path

    def visit(self, node: str) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if node not in self._nodes:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            actor = import_ray().remote(NodeFolder).options(num_cpus=0, scheduling_strategy=there)
            self._nodes[node] = actor.remote(self._workers_folder)

    def fetch(self) -> None:
        """Never raises: a node that has gone must not end the launch."""
        ray = import_ray()
        listings = {node: actor.listing.remote(self._run) for node, actor in self._nodes.items()}
        for node, listing in listings.items():
            try:
                self._fetch_from(node, *ray.get(listing, timeout=_PATIENCE))
            except (ray.exceptions.RayError, OSError) as error:
                say(
                    f"the journal on node {node[:8]} could not be fetched ({type(error).__name__})."
                )
                if isinstance(error, ray.exceptions.RayActorError):
                    del self._nodes[node]

    def _fetch_from(self, node: str, found: dict[str, bytes], entries: list[Entry]) -> None:
        run_folder = self._folder / self._run
        if any((run_folder / layout.lock_path(writer)).exists() for writer in found):
            return  # that node's folder is this one
        for entry in entries:
            is_new = self._fetched.get((node, entry.path)) != entry
            if is_new and self._copy(self._nodes[node], entry):
                self._fetched[node, entry.path] = entry
        tails = {entry.path for entry in entries}
        for writer, card in found.items():
            if f"{self._run}/{layout.tail_path(writer)}" not in tails:
                (run_folder / layout.tail_path(writer)).unlink(missing_ok=True)
            layout.make_folder(run_folder / layout.WRITERS)
            layout.replace_file(run_folder / layout.card_path(writer), card)

    def _copy(self, actor: Any, entry: Entry) -> bool:
        target = self._folder / entry.path
        part = layout.make_folder(target.parent) / f".{target.name}.part"
        with part.open("wb") as file:
            for offset in range(0, entry.size, _CHUNK_BYTES):
                chunk = import_ray().get(actor.read.remote(entry.path, offset), timeout=_PATIENCE)
                if chunk is None:  # a tail that has been sealed since
                    part.unlink()
                    return False
                file.write(chunk)
        layout.share(part)
        part.replace(target)
        return True

    def close(self) -> None:
        for actor in self._nodes.values():
            import_ray().kill(actor)
