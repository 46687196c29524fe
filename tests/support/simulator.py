"""A simulated host and device, whose true times are known exactly, and the stamps that they give.

Times are microseconds. The device runs programs in order, and the host may be `lead` ahead.
"""

import bisect
import contextlib
import itertools
import random
from collections import Counter

from support.journals import card
from tpuobs.journal.writer import JournalWriter
from tpuobs.model import pace, stamps
from tpuobs.recording.errors import InternalErrors
from tpuobs.recording.loss import Role
from tpuobs.recording.numbering import Numbering
from tpuobs.recording.writer.figures import LiveFigures
from tpuobs.timing.timeline import Timeline

MS = stamps.MILLISECOND


class Job:
    def __init__(self, lead=32, evidence="programs", seed=0):
        self.now, self.lead, self.evidence = 0, lead, evidence
        self.random = random.Random(seed)
        self.busy = []  # start, end and true category
        self.turns = []  # when the device finished each turn of the loop
        self.host = []  # the same, for the host's own work
        self.numbering = Numbering(lambda: self._stamps.append(stamps.NewEpoch(self.now)))
        self._stamps = []  # work is finished later, when the poller's looks are known
        self._blind = []  # while the GIL was held
        self._compiled = set()

    @property
    def device_free(self):
        return self.busy[-1][1] if self.busy else 0

    def work(self, length, truth="other", marked=None, holds_gil=False):
        self.host.append((self.now, self.now + length, truth))
        if holds_gil:
            self._blind.append((self.now, self.now + length))
        self.now += length
        if marked:
            self._stamps.append(stamps.Span(self.now, marked, length))

    def wait(self):
        self.now = max(self.now, self.device_free) + 20

    def dispatch(self, program, length, truth="productive"):
        is_first = program not in self._compiled
        if is_first:
            self._compiled.add(program)
            self.work(200 * MS, "compile", "compile")
        if len(self.busy) >= self.lead:
            self.now = max(self.now, self.busy[-self.lead][1])
        self.now += 50
        start = max(self.now, self.device_free)
        self.busy.append((start, start + length, truth))
        if self.evidence == "programs":
            source = stamps.FIRST_CALL if is_first else stamps.PROGRAM
            self._stamps.append((self.now, source, program, start + length))

    @contextlib.contextmanager
    def step(self, number):
        self.numbering.use(stamps.RUN_STEP)
        self._stamps.append(
            stamps.StepBegin(self.now, self.numbering.marked(number), stamps.RUN_STEP)
        )
        yield
        self._stamps.append(stamps.StepEnd(self.now))

    @contextlib.contextmanager
    def phase(self, name, productive=None):
        self.numbering.epochs.restored |= name == "restore"
        self._stamps.append(stamps.PhaseBegin(self.now, name, productive))
        yield
        self._stamps.append(stamps.PhaseEnd(self.now, name))

    def log(self, step, pending=True, role=Role.LOSS, steps=1, ready_at=None, tokens=None):
        """With `pending` off, the host first waits for the value."""
        self.now += 10
        ready_at = ready_at or self.device_free
        if not pending:
            self.now = max(self.now, ready_at) + 20
        step, source = self.numbering.logged((role.name,), (), role, step, steps)
        if ready_at > self.now:
            label = "eval" if role is Role.EVAL else source or ""
            self._stamps.append((self.now, stamps.ARRAYS, label, ready_at))
        if tokens is not None:
            self._stamps.append(stamps.Amount(self.now, "tokens", step, tokens))
        if source:
            self._stamps.append(stamps.Logged(self.now, step, source, steps, ready_at <= self.now))

    def add(self, stamp):
        self._stamps.append(stamp)

    def _seen(self, at, source, program, end):
        before = end - self.random.randrange(1, MS)
        after = before + MS
        for start, stop in self._blind:
            if start < end < stop:
                before, after = start, stop
        return stamps.Work(at, source, program, max(0, before - at), after - at)

    def _finished_stamps(self):
        work = [self._seen(*one) if type(one) is tuple else one for one in self._stamps]
        return [stamps.Start(0, 0.0), *work, stamps.End(self.now)]

    def finish(self):
        self.wait()
        self.rows = []
        self.stamps = self._finished_stamps()
        start, *rest = self.stamps
        self.timeline = Timeline(start, self.rows.append)
        for stamp in rest:
            self.timeline.take(stamp)
        self.figures = pace.figures([self.timeline.rates.totals])
        self.seconds = sum((Counter(row.seconds) for row in self.rows), Counter())
        self.untimed = [row.untimed for row in self.rows if row.untimed]
        self.step_times = [r.values["perf/step_time"] for r in self.rows if len(r.values) > 1]
        return self

    def write(self, folder):
        seen, source = self.now / stamps.SECOND, self.numbering.source
        writer = JournalWriter(folder / "run", card(seen=seen, step_source=source))
        timeline = LiveFigures(writer, InternalErrors(strict=True), self.stamps[0]).timeline
        for stamp in self.stamps[1:]:
            timeline.take(stamp)
        writer.flush()
        writer.close()

    def truth(self, redone=(0, 0), within=None):
        """Seconds by category: the device's work where it had any, and else the host's."""
        wanted = [(start, end, True) for start, end in within or [(0, self.now)]]
        edges = {0, self.now, *redone}
        edges.update(
            edge for start, end, _ in self.busy + self.host + wanted for edge in (start, end)
        )
        edges, spent = sorted(edges), Counter()
        for start, end in itertools.pairwise(edges):
            if not _at(wanted, start):
                continue
            category = _at(self.busy, start) or _at(self.host, start) or "other"
            spent["redone" if redone[0] <= start < redone[1] else category] += end - start
        return Counter({name: length / stamps.SECOND for name, length in spent.items()})


def _at(stretches, moment):
    position = bisect.bisect_right(stretches, moment, key=lambda stretch: stretch[0]) - 1
    return stretches[position][2] if position >= 0 and moment < stretches[position][1] else None
