"""Where runs live: a folder or a GCS bucket, with one layout."""

from __future__ import annotations

import os

from tpuobs.model import imports, parsing
from tpuobs.model.destinations import require_extras
from tpuobs.model.settings import default_dir
from tpuobs.store.base import Store
from tpuobs.store.folder import FolderStore


def open_store(location: str | os.PathLike[str] | None = None) -> Store:
    """By default TPUOBS_STORE, or else the local journal folder."""
    chosen = parsing.setting("store", parsing.store, location)
    return store_at(chosen or str(default_dir()))


def store_at(location: str) -> Store:
    """For a location that has been parsed already, such as a card's."""
    if location.startswith("gs://"):
        require_extras(location, ())
        with imports.IN_TURN:
            from tpuobs.store.gcs import GcsStore

        return GcsStore(location)
    return FolderStore(location)
