"""Contains tpuobs's own faults: one warning a cause, a counter, and training goes on."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterator

from tpuobs.model.errors import TpuobsError
from tpuobs.model.spelling import printable

_MOST_WARNINGS = 100


def say(message: str) -> None:
    """Straight to stderr: the user's logging may be unconfigured, or may feed this run."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed
        sys.stderr.write(f"tpuobs: {printable(message)}\n")
        sys.stderr.flush()


class Faults:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.dropped: dict[str, int] = {}
        self.unraised: TpuobsError | None = None
        self.unrecorded: list[str] = []  # warnings that have yet to reach the journal
        self._warned: set[Hashable] = set()

    def warn(self, cause: Hashable, message: str) -> None:
        if cause not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(cause)
            self.unrecorded.append(message)
            say(message)

    def count(self, reason: str, count: int = 1) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + count

    def drop(self, reason: str, message: str, count: int = 1, key: Hashable = None) -> None:
        """Something was lost. In strict mode, the user's next call raises."""
        self.count(reason, count)
        if self.strict:
            self.unraised = self.unraised or TpuobsError(message)
        else:
            self.warn((reason, key), message)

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
