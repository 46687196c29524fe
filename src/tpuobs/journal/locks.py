"""File locks that tell whether a process is alive, even from another container.

These are `lockf` locks: a forked data loader would keep a dead trainer's `flock`. A process
loses such a lock when it closes any descriptor of the file, so it never opens one that it holds.
"""

from __future__ import annotations

import os
import threading
from pathlib import Path

from tpuobs.model import layout

_held: set[str] = set()
_guard = threading.RLock()


def _forget_in_child() -> None:
    global _guard
    _held.clear()
    _guard = threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)


class Lock:
    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.realpath(path))
        self._descriptor: int | None = None

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def acquire(self) -> bool:
        """Takes the lock if it is free. Never waits."""
        with _guard:
            if self.held or str(self._path) in _held:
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
            _held.add(str(self._path))
            self._descriptor = descriptor
            return True

    def release(self) -> None:
        with _guard:
            if self._descriptor is not None:
                os.close(self._descriptor)
                _held.discard(str(self._path))
                self._descriptor = None


def is_locked(path: Path) -> bool | None:
    """Whether a live process holds the lock; None if there is no such lock to look at."""
    real = os.path.realpath(path)
    with _guard:
        if real in _held:
            return True
        try:
            descriptor = os.open(real, os.O_RDONLY | os.O_CLOEXEC)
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
