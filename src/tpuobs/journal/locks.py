"""File locks that tell whether a process is alive, even from another container.

These are `lockf` locks: a forked data loader would keep a dead trainer's `flock`. A process
loses such a lock when it closes any descriptor of the file, so it never opens one that it holds.
"""

from __future__ import annotations

import os
import threading
from pathlib import Path

from tpuobs.model import layout

# By device and inode, since a file can have several paths.
_held: set[object] = set()
_guards: dict[str, threading.RLock] = {}


def _guard(path: Path) -> threading.RLock:
    """One for each file name, so that a stalled disk holds up no other lock."""
    return _guards.setdefault(os.path.basename(path), threading.RLock())


def _forget_in_child() -> None:
    _held.clear()
    _guards.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def _identity(file: Path | int) -> tuple[int, int] | None:
    try:
        stat = os.stat(file)
    except OSError:
        return None
    return stat.st_dev, stat.st_ino


class Lock:
    """One lock file, held from `acquire` until `release` or the end of the process.

    Any thread may use it. At most one Lock in a process holds a given file, and a forked child
    holds none.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._identity: object = None

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    @property
    def was_removed(self) -> bool:
        """The file that we hold has gone, so that it keeps nobody out any more."""
        return self.held and _identity(self._path) != self._identity

    def acquire(self) -> bool:
        """Takes the lock if it is free, and again if its file was removed. Never waits."""
        with _guard(self._path):
            if self.was_removed:
                self.release()
            if self.held or _identity(self._path) in _held:
                return self.held
            layout.make_folder(self._path.parent)
            descriptor = layout.open_shared(self._path, os.O_RDWR)
            try:
                os.lockf(descriptor, os.F_TLOCK, 0)
            except OSError as error:
                os.close(descriptor)
                if isinstance(error, BlockingIOError | PermissionError):
                    return False
                raise
            self._descriptor, self._identity = descriptor, _identity(descriptor)
            _held.add(self._identity)
            return True

    def release(self) -> None:
        with _guard(self._path):
            if self._descriptor is not None:
                _held.discard(self._identity)
                os.close(self._descriptor)
                self._descriptor = None


def is_locked(path: Path) -> bool | None:
    """Whether a live process holds the lock; None if there is no such lock to look at."""
    with _guard(path):
        if _identity(path) in _held:
            return True
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        except OSError:
            return None
        try:
            os.lockf(descriptor, os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
        except OSError:
            return None
        finally:
            os.close(descriptor)
        return False
