"""Contains tpuobs's own errors: one warning a cause, a counter, and training goes on."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator

from tpuobs.model.errors import TpuobsError
from tpuobs.model.formatting import printable

# For each kind, so that many small warnings leave room for a serious one.
_MOST_WARNINGS = 100


def say(message: str) -> None:
    """Straight to stderr: the user's logging may be unconfigured, or may feed this run."""
    # stderr may be closed, or a signal handler may have interrupted a write to it.
    with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
        sys.stderr.write(f"tpuobs: {printable(message)}\n")
        sys.stderr.flush()


class InternalErrors:
    """Any thread may report here. Warnings go to stderr and the journal, and counts to the card."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.dropped: dict[str, int] = {}
        self.unraised: TpuobsError | None = None
        self._early_warnings: list[str] = []  # from before there was a journal
        self._record: Callable[[str], None] = self._early_warnings.append
        self._warned: dict[str, set[Hashable]] = {}

    def warn(self, kind: str, message: str, key: Hashable = None) -> None:
        """Says it once for each kind and key."""
        warned = self._warned.setdefault(kind, set())
        if key not in warned and len(warned) < _MOST_WARNINGS:
            warned.add(key)
            say(message)
            self._record(message)

    def record_warnings_with(self, record: Callable[[str], None]) -> None:
        self._record = record
        for message in self._early_warnings:
            record(message)

    def count(self, reason: str, count: int = 1) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + count

    def drop(self, reason: str, message: str, count: int = 1, key: Hashable = None) -> None:
        """Something was lost. In strict mode, the user's next call raises."""
        self.count(reason, count)
        if self.strict:
            self.unraised = self.unraised or TpuobsError(message)
        else:
            self.warn(reason, message, key)

    def internal(self, doing: str, error: Exception) -> None:
        self.drop("internal", f"could not {doing} ({error!r}). Training goes on.", key=doing)

    @contextlib.contextmanager
    def contained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.internal(doing, error)

    def raise_if_strict(self) -> None:
        error, self.unraised = self.unraised, None
        if error:
            raise error
