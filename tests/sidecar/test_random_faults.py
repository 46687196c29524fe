"""After any sequence of faults, each value is in the store once, or is reported as lost."""

import contextlib
import random
from collections import Counter

import pytest

from support.processes import (
    command,
    command_json,
    eventually,
    finish,
    start_script,
    strict_json,
    wait_for_line,
)
from tpuobs.journal.segment import Segment
from tpuobs.model import layout
from tpuobs.model.records import Column
from tpuobs.reading.history import open_history

CAP = 30_000  # the sidecar's alone, so that it frees but the trainer drops nothing

TRAINER = """
    import random
    from tpuobs.journal.writer import JournalWriter

    JournalWriter.__init__.__defaults__ = (12_000,)  # small segments
    with tpuobs.run(id="run", store=sys.argv[1], close_timeout=1) as run:
        for line in sys.stdin:
            for value in range(*map(int, line.split())):
                run.log({"value": value, "noise": random.random()}, value)
            run.flush(60)
            print("ready")
"""

# The real command, with minutes turned into fractions of a second.
SIDECAR = """
    from tpuobs.cli import main
    from tpuobs.model import back_off as pauses
    from tpuobs.sidecar import back_off, route, sending, service
    from tpuobs.sinks import freeing, mirror

    pauses.DELIVERY = pauses.BackOff(0.1, 0.5)
    back_off._AFTER_A_LASTING_ERROR = route._IDLE_SECONDS = service._TICK = 0.1
    freeing._LONGEST_PAUSE = freeing._DOUBT_SECONDS = 0.1
    mirror.UPLOAD_SECONDS, sending.AUDIT_SECONDS = 0.3, 2.0
    sys.argv[1:] = ["sidecar", "--collector", "none", "--export", "none"]
    main()
"""


class FolderUnderTest:
    """The store is a link, which leads to a plain file during an outage."""

    def __init__(self, parent):
        self.root, self._link = parent / "disk", parent / "store"
        self.location = str(self._link)
        self.root.mkdir()
        (parent / "nothing").touch()
        self.set_outage(False)

    def set_outage(self, is_out):
        new = self._link.with_name("new")
        new.symlink_to("nothing" if is_out else "disk")
        new.replace(self._link)

    def paths(self):
        return sorted(str(p.relative_to(self.root)) for p in self.root.glob("run/*/[!.]*"))

    def read(self, path):
        with contextlib.suppress(FileNotFoundError):
            return (self.root / path).read_bytes()
        return b""

    def replace(self, path, content):
        if content is None:
            (self.root / path).unlink(missing_ok=True)
        else:
            layout.replace_file(self.root / path, content)


class BucketUnderTest:
    location = "gs://bucket"

    def __init__(self, gcs):
        self._gcs = gcs

    def set_outage(self, is_out):
        self._gcs.faults.always = "denied" if is_out else None

    def paths(self):
        return self._gcs.names()

    def read(self, path):
        stored = self._gcs.objects.get(path)
        return stored.content if stored else b""

    def replace(self, path, content):
        with self._gcs.lock:
            if content is None:
                self._gcs.objects.pop(path, None)
            else:
                self._gcs.put(path, content)


def values_in(segment):
    found = set()
    for table in Segment.decode(segment).tables.values():
        if Column("value") in table.columns:
            found.update(table.cells[2 + table.columns.index(Column("value")) :: table.width])
    return found


class World:
    """A real trainer, sidecar and store, and what must be true of them."""

    def __init__(self, folder, store, seed):
        self.folder, self.store, self.chance = folder, store, random.Random(seed)
        self.trainer = self.sidecar = None
        self.is_out = False
        self.logged = 0  # the values below this have reached the journal
        self.harmed = {}  # the values of each stored segment that was tampered with

    def log(self):
        if self.trainer is None:
            self.trainer = start_script(TRAINER, self.store.location, stdin=-1)
        for _ in range(self.chance.randrange(2, 5)):
            end = self.logged + self.chance.randrange(100, 500)
            print(self.logged, end, file=self.trainer.stdin, flush=True)
            wait_for_line(self.trainer)
            self.logged = end

    def kill_trainer(self):
        if self.trainer:
            self.trainer.kill()
            self.trainer.wait()
        self.trainer = None

    def finish_trainer(self):
        if self.trainer:
            finish(self.trainer)
        self.trainer = None

    def start_sidecar(self):
        if self.sidecar is None:
            self.sidecar = start_script(SIDECAR, env={"TPUOBS_MAX_JOURNAL_SIZE": CAP})

    def kill_sidecar(self):
        if self.sidecar:
            assert self.sidecar.poll() is None, self.sidecar.stderr.read()
            self.sidecar.kill()
            self.sidecar.wait()
        self.sidecar = None

    def begin_outage(self):
        self.is_out = True
        self.store.set_outage(True)

    def end_outage(self):
        self.is_out = False
        self.store.set_outage(False)

    def delete_objects(self):
        for path in self.store.paths():
            if self.chance.random() < 0.3:
                self._harm(path, self.chance.choice([None, None, b""]))

    def corrupt_objects(self):
        """Only those that are still here too, which needs freeing to stand still."""
        self.kill_sidecar()
        for path in self.store.paths():
            content = self.store.read(path)
            if content and (self.folder / path).exists() and self.chance.random() < 0.5:
                self._harm(path, bytes(len(content)))

    def _harm(self, path, content):
        if layout.parse_sealed(path):
            self.harmed.setdefault(path, set()).update(values_in(self.store.read(path)))
        self.store.replace(path, content)

    def free(self):
        def is_freed():
            here = {str(p.relative_to(self.folder)) for p in self.folder.glob("run/journal/*.seg")}
            has_room = layout.bytes_used(self.folder, layout.JOURNAL) <= 0.75 * CAP
            return has_room or here <= set(self.harmed)

        self.end_outage()
        self.start_sidecar()
        self.log()
        eventually(is_freed)

    def sync(self):
        if self.is_out:
            assert "is behind" in command("sync", "--timeout", "1s", status=1).stderr
        else:
            self.check(strict_json(command("sync", "--json").stdout))

    def check(self, outcomes):
        lost = [
            path
            for path in self.harmed
            if not (self.folder / path).exists() and not self.store.read(path)
        ]
        (outcome,) = outcomes
        assert outcome["skipped_segments"] == ({"run": len(lost)} if lost else {})
        journals = open_history("run", self.store.location).journals()
        stored = Counter(v for journal in journals for v in journal.column(Column("value"))[2])
        expected = set(range(self.logged)).difference(*(self.harmed[path] for path in lost))
        assert stored == Counter(expected)
        return lost


ACTIONS = [
    *[World.log] * 3,
    *[World.free, World.start_sidecar, World.delete_objects] * 2,
    *(World.kill_trainer, World.finish_trainer, World.kill_sidecar, World.corrupt_objects),
    *(World.begin_outage, World.end_outage, World.sync),
]


@pytest.mark.parametrize(("seed", "in_gcs"), [(1, False), (2, False), (3, True)])
def test_every_value_is_stored_once_or_reported_lost(folder, tmp_path, gcs, seed, in_gcs):
    world = World(folder, BucketUnderTest(gcs) if in_gcs else FolderUnderTest(tmp_path), seed)
    world.log()
    for action in world.chance.sample(2 * ACTIONS, 2 * len(ACTIONS)):
        print(action.__name__)  # shown if the test fails
        action(world)
    world.end_outage()
    world.kill_trainer()
    lost = world.check(command_json("sync"))
    reported = [
        p for p in open_history("run", folder).problems if p.startswith(world.store.location)
    ]
    assert len(reported) == bool(lost)
    assert all(f"lacks {len(lost)} segment" in problem for problem in reported)
