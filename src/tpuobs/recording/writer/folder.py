"""Opens the journal, in the folder that was asked for or else in a temporary one."""

from __future__ import annotations

import contextlib
import copy
import errno
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from tpuobs.journal.writer import JournalWriter
from tpuobs.model import layout
from tpuobs.model.errors import SettingError
from tpuobs.model.records import Card
from tpuobs.model.settings import Settings
from tpuobs.recording.errors import InternalErrors

_OPEN_SECONDS = 5.0


def is_on_gcsfuse(folder: Path) -> bool:
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    except (OSError, ValueError):
        return False
    real = Path(os.path.realpath(folder))
    return any("gcsfuse" in kind and real.is_relative_to(point) for _, point, kind, *_ in mounts)


class _Opening:
    """Opens a journal on a thread of its own, which can be left behind on a stalled disk."""

    def __init__(self, find_folder: Callable[[], Path], card: Card) -> None:
        self.folder = Path()
        self._find_folder, self._card = find_folder, card
        self._results: queue.SimpleQueue[JournalWriter | Exception] = queue.SimpleQueue()
        self._unclaimed = (
            threading.Lock()
        )  # taken by the result or the deadline, whichever is first

    def journal(self) -> JournalWriter:
        threading.Thread(target=self._open, name="tpuobs-open", daemon=True).start()
        try:
            result = self._results.get(timeout=_OPEN_SECONDS)
        except queue.Empty:
            if self._unclaimed.acquire(blocking=False):
                why = f"no answer in {_OPEN_SECONDS:g} s"
                raise TimeoutError(errno.ETIMEDOUT, why) from None
            result = self._results.get()
        if isinstance(result, Exception):
            raise result
        return result

    def _open(self) -> None:
        result: JournalWriter | Exception
        try:
            self.folder = self._find_folder()
            _refuse_gcsfuse(self.folder)
            result = JournalWriter(self.folder / self._card.run, self._card)
        except Exception as error:
            result = error
        if self._unclaimed.acquire(blocking=False):
            self._results.put(result)
        elif isinstance(result, JournalWriter):  # too late: it must not read as a lost attempt
            with contextlib.suppress(OSError):
                (self.folder / self._card.run / layout.card_path(self._card.writer)).unlink()
                result.close()


def _refuse_gcsfuse(folder: Path) -> None:
    if is_on_gcsfuse(folder):
        raise SettingError(
            f"dir={str(folder)!r} is a gcsfuse mount, which has no locks and shows a file "
            "only once it is closed. Leave dir on a local disk, and pass the bucket as store."
        )


def _temporary_folder() -> Path:
    import tempfile

    return Path(tempfile.mkdtemp(prefix="tpuobs-"))


def open_journal(settings: Settings, card: Card, errors: InternalErrors) -> JournalWriter | None:
    """A full, read-only or stalled disk is not a wrong setting, and must not stop training."""
    asked = settings.dir
    try:
        return _Opening(lambda: asked, card).journal()
    except OSError as error:
        problem = f"dir={str(asked)!r} cannot be written ({error.strerror})"
        if settings.strict or isinstance(error, NotADirectoryError | FileExistsError):
            raise SettingError(f"{problem}. Choose another folder.") from None
    fallback = _Opening(_temporary_folder, copy.deepcopy(card))
    try:
        journal = fallback.journal()
    except OSError:
        errors.warn("folder", f"{problem}, so nothing is being recorded. Choose another folder.")
        return None
    settings.dir = fallback.folder
    errors.warn("folder", f"{problem}, so this run is in {settings.dir} instead.")
    return journal
