"""The writer thread: empties the inbox into the journal, five times a second."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from tpuobs.journal.writer import JournalWriter
from tpuobs.model import records
from tpuobs.model.settings import Settings
from tpuobs.recording import inbox as kinds
from tpuobs.recording.devices import Devices
from tpuobs.recording.disk import DiskGuard
from tpuobs.recording.faults import Faults
from tpuobs.recording.inbox import Inbox, Item
from tpuobs.recording.performance import Performance
from tpuobs.recording.scribe import Scribe, Unread
from tpuobs.recording.sequencer import Sequencer
from tpuobs.recording.timeline import Timeline

_TICK = 0.2
_EAGER_TICK = 0.005
_HEARTBEAT = 1.0
_BYTES_PER_FLUSH = 2 << 20


class Recorder:
    def __init__(
        self,
        settings: Settings,
        journal: JournalWriter,
        faults: Faults,
        wall_offset: float,
        devices: Callable[[], Devices | None],
        on_first_step: Callable[[], None],
    ) -> None:
        self.inbox = Inbox(faults)
        self.performance = Performance(settings, journal, faults, wall_offset, devices)
        self.timeline = Timeline(journal.card.started - wall_offset, self.performance.add)
        self.sequencer = Sequencer(self.timeline, threading.get_ident())
        self.scribe = Scribe(settings, journal, faults, self.performance)
        self.disk = DiskGuard(settings, journal, faults)
        self.compiling = False  # the watchdog's to set
        self._journal = journal
        self._card = journal.card
        self._faults = faults
        self._wall_offset = wall_offset
        self._on_first_step = on_first_step
        self._unread: list[Unread] = []
        self._flushes_asked = 0
        self._flushes_reached: list[threading.Event] = []
        self._highest_step = -math.inf
        self._card_written: tuple[float, object] = (0.0, None)
        self._last_status: str | None = None
        self._thread = threading.Thread(target=self._run, name="tpuobs-writer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def flush(self, timeout: float) -> bool:
        written = threading.Event()
        self.inbox.items.append((kinds.FLUSH, 0, written))
        self.inbox.wake.set()
        return written.wait(timeout) and not self.disk.failing

    def close(self, status: str, timeout: float) -> bool:
        self._last_status = status
        self.inbox.wake.set()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while self._last_status is None:
            self.inbox.wake.wait(_EAGER_TICK if self._flushes_asked else _TICK)
            self.inbox.wake.clear()
            with self._faults.contained("write the journal"):
                self._drain()
        with self._faults.contained("write the last values"):
            self._drain()
            self._finish()
        with self._faults.contained("close the journal"):
            self._write_out()
            self.disk.give_up()
            self._update_card()
            self._card.status = self._last_status
            if self._last_status == "finished" and self._card.dispatched_step is not None:
                self._card.last_step = self._card.dispatched_step
        with self._faults.contained("close the journal"):
            self._journal.close()

    def _drain(self) -> None:
        items = self.inbox.items
        remaining = len(items)
        while True:
            freed = 0
            while remaining and freed < _BYTES_PER_FLUSH:
                remaining -= 1
                try:
                    freed += self._take(items.popleft())
                except Exception as error:
                    self._faults.internal("record a call", error)
            self.inbox.size -= freed
            self._read_ready_arrays()
            self.sequencer.release()
            self._write_out()
            if not remaining:
                break
        if self.timeline.on_device and not (self.sequencer.waiting or items):
            self.timeline.settle_if_quiet(time.monotonic(), 1.0)

    def _take(self, item: Item) -> int:
        """Returns the bytes of queue that this frees."""
        kind, cost = item[0], item[1]
        sequencer = self.sequencer
        if kind == kinds.NUMBERS:
            _, _, values, step, at, thread = item
            if step > self._highest_step:
                self._saw_step(step)
            has_loss = self.scribe.write(
                tuple(values), tuple(values.values()), (), step, at + self._wall_offset
            )
            sequencer.logged(step, at, thread, None, has_loss)
        elif kind == kinds.LOG:
            _, _, keys, numbers, pending, step, labels, at, thread = item
            if type(step) is not int:
                self._unread.append(Unread(pending, step, labels, cost, keys, numbers))
                sequencer.logged(None, at, thread, pending)
                return 0
            if step > self._highest_step:
                self._saw_step(step)
            has_loss = bool(keys) and self.scribe.write(
                keys, numbers, labels, step, at + self._wall_offset
            )
            sequencer.logged(step, at, thread, pending, has_loss)
            if pending is not None:
                self._unread.append(Unread(pending, step, labels, cost))
                return 0
        elif kind == kinds.STEP_ENTER:
            self._saw_step(item[2])
            self._card.marks_steps = True
            sequencer.enter_step(*item[2:])
        elif kind == kinds.STEP_LEAVE:
            sequencer.leave_step(*item[2:])
        elif kind == kinds.SPAN:
            sequencer.span(*item[2:])
            self.performance.sees_data = sequencer.sees_data
        elif kind == kinds.PHASE_ENTER:
            sequencer.enter_phase(*item[2:])
        elif kind == kinds.PHASE_LEAVE:
            sequencer.leave_phase(*item[2:])
            self.performance.sees_data = sequencer.sees_data
        elif kind == kinds.NOTE:
            self._journal.add_note(item[2])
        elif kind == kinds.READINGS:
            step = records.NO_STEP if self._card.last_step is None else self._card.last_step
            self._journal.add_row(tuple(item[2]), step, item[3], item[2].values())
        elif kind == kinds.RENUMBER:
            self._card.first_step, self._highest_step = None, -math.inf
            sequencer.then(self.timeline.renumber)
        elif kind == kinds.FLUSH:
            self._flushes_asked += 1
            sequencer.then(self._reach_flush, item[2])
        return int(cost)

    def _saw_step(self, step: int) -> None:
        if step > self._highest_step > -math.inf:
            self._card.stride = step - int(self._highest_step)
        self._highest_step = self._card.dispatched_step = step
        if self._card.first_step is None:
            self._card.first_step = step
            with self._faults.contained("find this process's rank"):
                self._on_first_step()

    def _read_ready_arrays(self) -> None:
        ready: list[Unread] = []
        waiting: list[Unread] = []
        for unread in self._unread:
            (waiting if unread.pending.ready_at is None else ready).append(unread)
        if not ready:
            return
        self._unread = waiting
        try:
            steps = self.scribe.write_arrays(ready, self._wall_offset)
            for unread, step in zip(ready, steps, strict=True):
                if type(unread.step) is not int:
                    self.sequencer.resolved_steps[unread.pending] = step
                    self._saw_step(step)
        finally:
            for unread in ready:
                unread.pending.read, unread.pending.arrays = True, []
                self.inbox.size -= unread.cost

    def _reach_flush(self, written: threading.Event) -> None:
        self.timeline.settle_if_quiet(math.inf, 0.0)
        self.performance.flush()
        self._flushes_reached.append(written)

    def _write_out(self) -> None:
        while self._faults.unrecorded:
            details = {"message": self._faults.unrecorded.pop(0)}
            now = time.monotonic() + self._wall_offset
            self._journal.add_note(records.event("warning", now, None, details, "warning"))
        self.scribe.forget_buffers()
        # The card goes first, since readers take a row's rank from it.
        self._write_card_if_due()
        self.disk.flush()
        if self._flushes_reached and not any(u.pending.ready_at for u in self._unread):
            self._flushes_asked -= len(self._flushes_reached)
            while self._flushes_reached:
                self._flushes_reached.pop().set()

    def _write_card_if_due(self) -> None:
        self._update_card()
        card, now = self._card, time.monotonic()
        state = (card.last_step, card.dispatched_step, card.status, card.phase, card.captures)
        written_at, written_state = self._card_written
        if state != written_state or now - written_at >= _HEARTBEAT or self._flushes_reached:
            self._card_written = (now, state)
            self.disk.write_card()

    def _update_card(self) -> None:
        card = self._card
        card.seen = time.monotonic() + self._wall_offset
        card.phase = "compile" if self.compiling else self.sequencer.open_phase
        card.dropped = dict(self._faults.dropped)
        if self.timeline.completed:
            card.last_step, completed_at = self.timeline.completed
            card.progressed = completed_at + self._wall_offset
            card.timing = "device" if self.timeline.on_device else "host"

    def _finish(self) -> None:
        if unfinished := sum(len(unread.pending) for unread in self._unread):
            message = f"{unfinished:,} logged arrays were still not ready when the run closed."
            self._faults.drop("never_ready", message, unfinished)
        now = time.monotonic()
        self.sequencer.leave_all_phases(now)
        self.sequencer.release(everything=True)
        self.timeline.account_until(now)
