"""One process's part in a run: its threads and hooks, from opening to closing."""

from __future__ import annotations

import dataclasses
import math
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from tpuobs.journal import cards
from tpuobs.journal.writer import JournalWriter
from tpuobs.model import limits, records
from tpuobs.model.settings import Settings
from tpuobs.recording import devices, environment, exits, identity, inbox
from tpuobs.recording.chores import Chore, Chores
from tpuobs.recording.clock import DeviceClock
from tpuobs.recording.faults import Faults
from tpuobs.recording.jax_hooks import JaxHooks
from tpuobs.recording.keeper import Keeper
from tpuobs.recording.launchers import Launch
from tpuobs.recording.log_events import LogEvents
from tpuobs.recording.numbering import Numbering
from tpuobs.recording.on_demand import OnDemand
from tpuobs.recording.plain import to_plain
from tpuobs.recording.profiler import Profiler
from tpuobs.recording.recorder import Recorder
from tpuobs.recording.self_check import SelfCheck
from tpuobs.recording.usage import ProcessUsage
from tpuobs.recording.watchdog import Watchdog
from tpuobs.recording.windows import Windows

# Integrations add readings of their own here. Each is told whether the run is closing.
SOURCES: list[Callable[[Session, bool], None]] = []


class Session:
    def __init__(
        self,
        settings: Settings,
        launch: Launch,
        journal: JournalWriter,
        faults: Faults,
        on_jax_loaded: Callable[[], None],
    ) -> None:
        self.settings, self.launch, self.faults = settings, launch, faults
        self.card = journal.card
        self.folder = settings.dir / self.card.run
        # Every time is the opening time plus monotonic time, so a clock that jumps changes none.
        self.wall_offset = time.time() - time.monotonic()
        self.resumed = self._steps_checked = False
        self.numbering = Numbering(faults, lambda: self.put((inbox.RENUMBER, 0)))
        self.clock = DeviceClock()
        self.recorder = Recorder(
            settings, journal, faults, self.wall_offset, self._find_devices, self._on_first_step
        )
        self.put = self.recorder.inbox.put
        self.profiler = Profiler(self)
        self.windows = Windows(self)
        self.self_check = SelfCheck(self)
        self._devices: devices.Devices | None = None
        self._shares_id = identity.shares_its_id(settings, launch)
        self._usage = ProcessUsage()
        self._hooks = JaxHooks(self, on_jax_loaded)
        self._keeper = Keeper(settings, self.card, faults)
        self._log_events = LogEvents(self.event, lambda: faults.count("log_rate"))
        own = [
            Chore("start the sidecar", 1.0, self._keeper.keep_alive),
            Chore("describe the environment", math.inf, self._describe_environment),
            Chore("look for capture requests", 0.5, OnDemand(self).look),
            Chore("watch for a hang", 0.5, Watchdog(self).look),
            Chore("look for faults", 1.0, self.self_check.look),
            Chore("check the step numbers", 1.0, self._warn_if_steps_restart),
            Chore("listen to JAX", 0.5, self._hooks.attach),
            Chore("measure the journal folder", 1.0, self.recorder.disk.measure),
            Chore("read this process's CPU and memory", 10.0, self._sample_usage),
        ]
        # These call into JAX's or Ray's runtime, which may be stuck when the others matter most.
        asking_jax = [
            Chore("look for a preemption notice", 1.0, self._hooks.check_preemption),
            Chore("read device memory", 10.0, self._hooks.sample_memory),
            Chore("take an integration's readings", 2.0, self._ask_sources),
        ]
        self._chores = [Chores("monitor", faults, own), Chores("jax", faults, asking_jax)]

    def start(self) -> None:
        self._hooks.attach()
        self.recorder.start()
        for chores in self._chores:
            chores.start()
        if self.launch.pathways:
            message = (
                "under Pathways one process drives every host, so hosts cannot be told apart "
                "and the chips' readings are not on this machine."
            )
            self.faults.warn("pathways", message)

    def note(self, kind: str, content: Mapping[str, Any], budget: int = limits.EVENT_BYTES) -> None:
        now = time.monotonic() + self.wall_offset
        self._put_note({"kind": kind, "time": now, "values": to_plain(content, budget)})

    def event(
        self, name: str, details: Mapping[str, Any], severity: str = "info", source: str = "tpuobs"
    ) -> None:
        now, plain = time.monotonic() + self.wall_offset, to_plain(details, limits.EVENT_BYTES)
        self._put_note(records.event(name, now, self.numbering.step, plain, severity, source))

    def _put_note(self, note: records.Note) -> None:
        self.put((inbox.NOTE, inbox.ITEM_BYTES + len(repr(note)), note))

    def span(self, phase: str, seconds: float) -> None:
        """A phase that ended just now, on this thread."""
        now = time.monotonic()
        self.put((inbox.SPAN, inbox.ITEM_BYTES, phase, now - seconds, now, threading.get_ident()))

    def readings(self, readings: Mapping[records.Column, float], at: float) -> None:
        cost = inbox.ITEM_BYTES + inbox.VALUE_BYTES * len(readings)
        self.put((inbox.READINGS, cost, dict(readings), at + self.wall_offset))

    def preempted(self) -> None:
        if self.card.status == "running":
            self.card.status = "preempted"
            self.event("preemption", {}, "warning")
            self.recorder.inbox.wake.set()

    def _describe_environment(self) -> None:
        self.note("environment", environment.describe())

    def _ask_sources(self, closing: bool = False) -> None:
        for source in SOURCES:
            source(self, closing)

    def _sample_usage(self) -> None:
        if readings := self._usage.sample():
            self.readings(readings, time.monotonic())

    def _find_devices(self) -> devices.Devices | None:
        if self._devices is None and (found := devices.current_devices()):
            self._devices = found
            self.card.accelerator = found.kind
            if found.backend != "cpu":
                self.card.chips = found.chips * found.local_count / found.count
            # Scripts often set their flags after the run has opened.
            facts = {"devices": dataclasses.asdict(found), "flags": environment.flags()}
            self.note("environment", facts)
            if self.launch.expects_tpu and found.backend not in ("tpu", "proxy"):
                self.event("wrong_backend", {"backend": found.backend}, "error")
                self.self_check.set("wrong_backend", True)
                message = (
                    f"this is a TPU host, but JAX is running on {found.backend}. "
                    "`tpuobs check` shows whether another process holds the chips."
                )
                self.faults.warn("wrong_backend", message)
        return self._devices

    def _on_first_step(self) -> None:
        identity.place(self.card, self.settings, self.launch)
        self._find_devices()
        if not self._shares_id and (self.card.world_size or 1) > 1:
            message = (
                "JAX has several processes, but each opened a run of its own. "
                "Pass id=, or open the run after jax.distributed.initialize()."
            )
            self.faults.warn("separate_runs", message)

    def _warn_if_steps_restart(self, closing: bool = False) -> None:
        # One call with no step may be only a note before the loop.
        if not (self.numbering.counted and (closing or self.numbering.step)) or self._steps_checked:
            return
        self._steps_checked = True
        if self.resumed or self._follows_an_attempt():
            message = (
                "this run was resumed but gives no step numbers, so its steps start at 0 again. "
                "Pass step= to log(), or use run.step(n)."
            )
            self.faults.warn("no_steps", message)

    def _follows_an_attempt(self) -> bool:
        if self.launch.restarts:
            return True
        others = (w for w in cards.local_writers(self.folder) if w != self.card.writer)
        return any(
            card and card.role == "trainer" and card.closed and card.status != "finished"
            for card in (cards.read_local_card(self.folder, writer) for writer in others)
        )

    def close(self, error: BaseException | None) -> None:
        """Takes at most `close_timeout` in all. Each stage leaves time for those after it."""
        began, allowed = time.monotonic(), self.settings.close_timeout

        def until(share: float) -> float:
            return max(0.0, began + share * allowed - time.monotonic())

        status = exits.status_of(error)
        if error is not None and status == "failed":
            self._record_failure(error)
        with self.faults.contained("finish the profile"):
            self.windows.close()
            self.profiler.close(until(0.6))
        if SOURCES and until(0.5) > 1:
            with self.faults.contained("take an integration's last readings"):
                self._ask_sources(closing=True)
        self._warn_if_steps_restart(closing=True)
        self._log_events.stop()
        self._hooks.detach()
        try:
            self.recorder.flush(until(0.7))
            for chores in self._chores:
                chores.stop(until(0.75))
            self.clock.stop(until(0.8))
        finally:  # a second Ctrl-C still leaves a last word
            self._find_devices()
            if self.card.status == "preempted":
                status = "preempted"
            closed = self.recorder.close(status, until(0.95))
        if closed:
            self._keeper.wait_for_delivery(began + 0.9 * allowed)
        else:
            message = f"the journal in {self.folder} was still being written at close_timeout."
            self.faults.warn("close", message)

    def _record_failure(self, error: BaseException) -> None:
        details = {"type": type(error).__name__, "message": error}
        # The end of a traceback says the most.
        text = "".join(traceback.format_exception(error))[-limits.EVENT_BYTES // 5 :]
        self.event("exception", details | {"traceback": text}, "error")
