"""Opens the journal, in the folder that was asked for or else in a temporary one."""

from __future__ import annotations

import os
from pathlib import Path

from tpuobs.journal.writer import JournalWriter
from tpuobs.model.errors import SettingError
from tpuobs.model.records import Card
from tpuobs.model.settings import Settings
from tpuobs.recording.errors import InternalErrors


def is_on_gcsfuse(folder: Path) -> bool:
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    except (OSError, ValueError):
        return False
    real = Path(os.path.realpath(folder))
    return any("gcsfuse" in kind and real.is_relative_to(point) for _, point, kind, *_ in mounts)


def open_journal(settings: Settings, card: Card, errors: InternalErrors) -> JournalWriter | None:
    """A full or read-only disk is not a wrong setting, and must not stop training."""
    if is_on_gcsfuse(settings.dir):
        raise SettingError(
            f"dir={str(settings.dir)!r} is a gcsfuse mount, which has no locks and shows a file "
            "only once it is closed. Leave dir on a local disk, and pass the bucket as store."
        )
    try:
        return JournalWriter(settings.dir / card.run, card)
    except OSError as error:
        problem = f"dir={str(settings.dir)!r} cannot be written ({error.strerror})"
        if settings.strict or isinstance(error, NotADirectoryError | FileExistsError):
            raise SettingError(f"{problem}. Choose another folder.") from None

    import tempfile

    try:
        settings.dir = Path(tempfile.mkdtemp(prefix="tpuobs-"))
        journal = JournalWriter(settings.dir / card.run, card)
    except OSError:
        errors.warn("folder", f"{problem}, so nothing is being recorded. Choose another folder.")
        return None
    errors.warn("folder", f"{problem}, so this run is in {settings.dir} instead.")
    return journal
