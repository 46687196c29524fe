"""Notices that a folder store's file system has been unmounted."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

from tpuobs.model import layout
from tpuobs.model.errors import DeliveryError


def mount_points() -> list[str]:
    try:
        return [partition.mountpoint for partition in psutil.disk_partitions(all=True)]
    except OSError:  # some sandboxes hide them
        return []


class MountGuard:
    """Remembers, in the journal folder, the mount that a store is on. One route's thread uses it.

    Without it, data would go into the bare folder beneath the mount, be freed as safely stored,
    and vanish when the mount came back.
    """

    def __init__(self, store: str, folder: Path) -> None:
        self._store = store
        self._record = folder / layout.PRIVATE / "mounts" / layout.short_hash(store)
        self._accepted: str | None = None

    def check(self) -> None:
        """Raises DeliveryError while the mount is gone."""
        os.path.isdir(f"{self._store}/.")  # wakes an automount that has expired
        real = Path(os.path.realpath(self._store))
        above = [point for point in mount_points() if real.is_relative_to(point)]
        nearest = max(above, key=len, default=None)
        if nearest is None or nearest == self._accepted:
            return
        earlier = self._recorded()
        if earlier and earlier not in above and real.is_relative_to(earlier):
            raise DeliveryError(
                f"{earlier}, which holds {self._store}, is no longer mounted. Mount it again or, "
                f"if the store has moved for good, remove {self._record}."
            )
        self._accepted = nearest
        if nearest not in ("/", earlier):
            with contextlib.suppress(OSError):
                layout.make_folder(self._record.parent)
                layout.replace_file(self._record, os.fsencode(nearest))

    def _recorded(self) -> str | None:
        try:
            return os.fsdecode(self._record.read_bytes())
        except OSError:
            return None
