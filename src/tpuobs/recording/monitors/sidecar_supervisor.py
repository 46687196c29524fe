"""Starts the run's sidecar, starts it again if it dies, and waits for it to deliver."""

from __future__ import annotations

import os
import shlex
import sys
import time
from pathlib import Path

from tpuobs.journal import locks, progress
from tpuobs.model import layout
from tpuobs.model.records import Card
from tpuobs.model.settings import Settings
from tpuobs.recording.errors import InternalErrors, say

_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0


def _sync_command(settings: Settings, card: Card) -> str:
    return shlex.join(["tpuobs", "sync", card.run, "--dir", str(settings.dir)])


def explain_stdout(settings: Settings, card: Card) -> None:
    """A sidecar that the run starts has no stdout that anyone reads."""
    by_hand = settings.dir / layout.lock_path("precedence")
    if settings.sidecar and "stdout" in card.export and not locks.is_locked(by_hand):
        say(
            "the stdout export is printed only by `tpuobs sidecar`, or by: "
            + _sync_command(settings, card)
        )


class SidecarSupervisor:
    def __init__(self, settings: Settings, card: Card, errors: InternalErrors) -> None:
        self._settings = settings
        self._card = card
        self._errors = errors
        self._folder = settings.dir / card.run
        self._log = self._folder / layout.PRIVATE / "sidecar.log"
        self._next_start = 0.0
        self._failed_starts = 0

    def keep_alive(self) -> None:
        if not self._settings.sidecar:
            return
        if locks.is_locked(self._folder / layout.lock_path("sidecar")):
            self._failed_starts, self._next_start = 0, 0.0
        elif time.monotonic() >= self._next_start:
            if self._failed_starts >= 3:
                self._errors.warn("sidecar", f"the sidecar does not stay up. See {self._log}.")
            pause = min(_FIRST_PAUSE * 2**self._failed_starts, _LONGEST_PAUSE)
            self._next_start = time.monotonic() + pause
            self._failed_starts = min(self._failed_starts + 1, 10)
            self._start()

    def _start(self) -> None:
        import subprocess

        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        home = Path(layout.__file__).parents[2]  # the folder that holds this package
        paths += [] if home.name.endswith("-packages") else [str(home)]
        command = [sys.executable, "-P", "-m", "tpuobs.sidecar"]
        command += [str(self._settings.dir), self._card.run, str(self._settings.linger)]
        log = layout.open_shared(self._log, os.O_WRONLY | os.O_APPEND)
        try:
            # Ray kills a worker's children and its process group. The shell's `&` escapes
            # the first, and the new session the second.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                timeout=10,
                check=True,
            )
        finally:
            os.close(log)

    def wait_for_delivery(self, deadline: float) -> None:
        """The machine may be deleted as soon as the script ends, so delivery gets a moment."""
        if self._unsent():
            self.keep_alive()
        has_sender = self._settings.sidecar or locks.is_locked(
            self._settings.dir / layout.lock_path("collector")
        )
        while (unsent := self._unsent()) and has_sender and time.monotonic() < deadline:
            if all(state.error for state in unsent.values()):
                break
            time.sleep(0.05)
        if unsent:
            say(self._describe(unsent, bool(has_sender)))

    def _unsent(self) -> dict[str, progress.Progress]:
        writer = self._card.writer
        keys = set(progress.awaited(self._folder, self._card))
        if "stdout" in self._card.export and not self._settings.sidecar:
            keys.add("stdout")
        states = {key: progress.load(self._folder, key, writer) for key in sorted(keys)}
        return {key: state for key, state in states.items() if not state.done}

    def _describe(self, unsent: dict[str, progress.Progress], has_sender: bool) -> str:
        errors: dict[str, str | None] = {}
        for key, state in unsent.items():
            sink = progress.sink_of(key)
            name = (self._card.store or "the store") if sink in ("store", "profiles") else sink
            errors[name] = errors.get(name) or state.error
        parts = [f"{name} ({why.rstrip('.')})" if why else name for name, why in errors.items()]
        command = _sync_command(self._settings, self._card)
        meanwhile = "The sidecar keeps trying; to send it yourself" if has_sender else "To send it"
        return f"not everything has reached {', '.join(parts)}. {meanwhile}: {command}"
