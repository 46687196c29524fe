"""Where runs live: a folder or a GCS bucket, with one layout."""

from __future__ import annotations

import os

from tpuobs.model import imports, parsing
from tpuobs.model.settings import default_dir, require_extras
from tpuobs.store.base import Store
from tpuobs.store.folder import FolderStore


def open_store(location: str | os.PathLike[str] | None = None) -> Store:
    """By default TPUOBS_STORE, or else the local journal folder."""
    chosen = parsing.setting("store", parsing.store, location) or str(default_dir())
    if chosen.startswith("gs://"):
        require_extras(chosen, ())
        with imports.IN_TURN:
            from tpuobs.store.gcs import GcsStore

        return GcsStore(chosen)
    return FolderStore(chosen)
