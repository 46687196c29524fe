"""Brings a capture's traces to a local folder that XProf may write in."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tpuobs.model import layout, limits
from tpuobs.model.errors import TpuobsError
from tpuobs.reading.captures import Capture, captures
from tpuobs.reading.history import History
from tpuobs.store.cache import cache_home
from tpuobs.store.folder import FolderStore

_CACHE_BYTES = 20 * limits.GIB


def choose_capture(history: History, name: str | None = None) -> Capture:
    """The newest that has files, by default."""
    run, usable = history.summary.id, [capture for capture in captures(history) if capture.paths]
    if not usable:
        raise TpuobsError(
            f"{run} has no traces in {history.store.location}. "
            "`tpuobs profile list` shows what was tried, and `tpuobs profile capture` takes one."
        )
    named = [capture for capture in usable if name in (None, capture.name)]
    if not named:
        known = ", ".join(capture.name for capture in usable[-8:])
        raise TpuobsError(f"{run} has no capture {name!r}. It has {known}.")
    return named[-1]


def fetch(
    history: History, capture: Capture, on_progress: Callable[[int], None] = lambda count: None
) -> tuple[Path, list[Path]]:
    """XProf's log folder, and the traces within it. The store's own files are only read."""
    store, home = history.store, cache_home() / "profiles"
    identity = f"{store.location} {capture.paths} {capture.time}"
    logdir = home / layout.short_hash(identity)
    folder = logdir / history.folder / layout.PROFILES / layout.slug(capture.name)
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(logdir)
    _trim(home)

    def bring(path: str) -> Path:
        target = folder / path.rpartition("/")[2]
        if target.exists():
            on_progress(target.stat().st_size)
        elif isinstance(store, FolderStore):
            target.unlink(missing_ok=True)
            target.symlink_to(store.root / path)
        else:
            part = folder / f".{os.urandom(4).hex()}.part"
            try:
                store.download(path, part, on_progress)
                part.replace(target)
            finally:
                part.unlink(missing_ok=True)
        return target

    with ThreadPoolExecutor(8) as pool:
        return logdir, list(pool.map(bring, capture.paths))


def _trim(home: Path) -> None:
    kept = 0
    with contextlib.suppress(OSError):  # another command is trimming too
        for logdir in sorted(home.iterdir(), key=lambda path: -path.stat().st_mtime)[1:]:
            kept += sum(file.lstat().st_size for file in logdir.rglob("*"))
            if kept > _CACHE_BYTES:
                shutil.rmtree(logdir)
