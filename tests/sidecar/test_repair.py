"""A store is compared with the journal and repaired, and nothing else may cost it data."""

import os
import random
import shutil
import time

import pytest

import tpuobs
from support.journals import card, write
from support.processes import SidecarProcess, command, command_json, eventually, script
from tpuobs.journal import progress
from tpuobs.journal.writer import JournalWriter
from tpuobs.model import layout
from tpuobs.model.destinations import Destination
from tpuobs.model.records import Column
from tpuobs.model.sidecar_options import Options
from tpuobs.sidecar import mounts, route, sending
from tpuobs.sidecar.delivery import Delivery
from tpuobs.sidecar.watcher import Watcher
from tpuobs.sinks import mirror
from tpuobs.store.folder import FolderStore

BUCKET = "gs://bucket/runs"
ROWS = 500


class Trainer:
    """A live writer whose every `train` seals one segment."""

    def __init__(self, folder, **settings):
        own = card(status="running", seen=time.time(), id_given=True, **settings)
        self.writer = JournalWriter(folder / "run", own, segment_bytes=1000)
        self.steps = 0

    def train(self, segments=1):
        for _ in range(segments):
            for step in range(self.steps, self.steps + ROWS):
                self.writer.add_row((Column("loss"),), step, step, [random.random()])
            self.steps += ROWS
            self.writer.flush()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def send(folder, monkeypatch):
    """Does what one tick of a sidecar does, in this process."""
    monkeypatch.setattr(mirror, "UPLOAD_SECONDS", 0.0)
    delivery, watcher = Delivery(Options(folder)), Watcher(folder)
    yield lambda: delivery.update(watcher.refresh()) or True
    delivery.update({})


def files(root):
    found = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root): path.read_bytes() for path in found}


def stored_steps(store):
    return len(tpuobs.load("run", store).series("loss"))


def state_in(store, folder, trainer):
    key = Destination("store", str(store)).key
    return progress.load(folder / "run", key, trainer.writer.card.writer)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-5]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ],
    ids=["removed", "emptied", "cut short", "overwritten"],
)
def test_sync_repairs_each_file_of_an_ended_run(folder, store, harm):
    write(folder, card(store=str(store)), {"loss": {0: 1}})
    command("sync")
    whole = files(store)
    for path in whole:
        harm(store / path)
        assert "is up to date" in command("sync").stderr
        assert files(store) == whole


def test_sync_writes_nothing_to_a_bucket_that_is_whole_and_sees_a_wrong_checksum(gcs, folder):
    write(folder, card(store=BUCKET), {"loss": {0: 1}})
    command("sync")
    gcs.writes.clear()
    command("sync")
    assert gcs.writes == []
    (name,) = gcs.names("*.seg")
    whole = gcs.objects[name].content
    gcs.put(name, bytes(len(whole)))
    command("sync")
    assert gcs.objects[name].content == whole


def test_a_damaged_local_segment_never_replaces_the_stores(folder, store):
    write(folder, card(store=str(store)), {"loss": {0: 1}})
    command("sync")
    whole = files(store)
    (segment,) = folder.glob("run/journal/*.seg")
    segment.write_bytes(segment.read_bytes()[:-5])
    command("sync")
    assert files(store) == whole


def test_a_live_runs_sidecar_repairs_it_and_its_earlier_attempts(folder, store, send, monkeypatch):
    monkeypatch.setattr(sending, "AUDIT_SECONDS", 0.0)
    write(folder, card(store=str(store), export=["tensorboard"]), {"early": {0: 1}})
    trainer = Trainer(folder, store=str(store), export=["tensorboard"], opened=200)
    (folder / "run/plugins/profile/start").mkdir(parents=True)
    (folder / "run/plugins/profile/start/host-0.xplane.pb").write_bytes(b"trace")
    trainer.train(3)

    def names():
        return {path for path in files(store) if not path.name.startswith(".")}

    # Two cards and a trace; and for each of four segments, itself and an event file.
    eventually(lambda: send() and len(names()) == 11)
    whole = names()
    eventually(lambda: state_in(store, folder, trainer).cursor.segment == 3)
    (store / "run").rename(store.parent / "removed")
    eventually(lambda: send() and names() == whole)
    assert stored_steps(store) == trainer.steps
    trainer.writer.close()


def test_sync_has_a_live_runs_sidecar_repair_an_earlier_attempt(folder, store):
    early = write(folder, card(store=str(store)), {"early": {0: 1}})
    trainer = Trainer(folder, store=str(store), opened=200)
    trainer.train()
    SidecarProcess("--collector", "none")
    eventually(lambda: len(tpuobs.load("run", store).series("early")) and stored_steps(store))
    (store / "run" / layout.sealed_path(early.writer, 0)).unlink()
    assert "is up to date" in command("sync").stderr
    assert len(tpuobs.load("run", store).series("early")) == 1
    trainer.writer.close()


def test_nothing_is_written_beneath_a_mount_that_has_gone(folder, tmp_path, send, monkeypatch):
    mount = tmp_path.resolve() / "mount"
    mounted, store = ["/", str(mount)], mount / "runs"
    monkeypatch.setattr(mounts, "mount_points", lambda: list(mounted))
    trainer = Trainer(folder, store=str(store))
    trainer.train()
    eventually(lambda: send() and stored_steps(store) == trainer.steps)
    mounted.pop()
    eventually(lambda: "is no longer mounted" in (state_in(store, folder, trainer).error or ""))
    mount.rename(tmp_path / "server")
    trainer.train(2)
    assert "is no longer mounted" in command("sync", "--timeout", "2s", status=1).stderr
    assert not mount.exists()
    (tmp_path / "server").rename(mount)
    mounted.append(str(mount))
    eventually(lambda: send() and stored_steps(store) == trainer.steps)
    trainer.writer.close()


def test_a_store_that_hangs_is_reported(folder, store, send, monkeypatch):
    def hang(self, prefix):
        eventually(lambda: answers)
        return []

    answers = []
    monkeypatch.setattr(route, "_STUCK_SECONDS", 0.2)
    monkeypatch.setattr(FolderStore, "written", hang)
    trainer = Trainer(folder, store=str(store))
    error = eventually(lambda: send() and state_in(store, folder, trainer).error)
    assert error == f"{store} does not answer."
    answers.append(True)
    eventually(lambda: state_in(store, folder, trainer).error is None)
    trainer.writer.close()


def test_rm_leaves_a_run_that_is_only_cut_off_from_its_store(gcs, folder, tmp_path):
    trainer = Trainer(folder, store=BUCKET)
    trainer.train()
    command("sync")
    for name, stored in gcs.objects.items():
        gcs.objects[name] = stored._replace(updated=time.time() - 130)
    assert tpuobs.runs(BUCKET)[0].status == "lost"
    remove, elsewhere = ("rm", "run", "--store", BUCKET), {"TPUOBS_DIR": tmp_path / "laptop"}
    assert "still running" in command(*remove, "--force", status=1).stderr
    assert "add --force" in command(*remove, env=elsewhere, status=1).stderr
    assert stored_steps(BUCKET) == trainer.steps
    command(*remove, "--force", env=elsewhere)
    assert gcs.names() == []
    trainer.writer.close()


def test_rm_takes_a_run_that_is_known_to_have_died(folder, store):
    script("tpuobs.run(id='run').flush(); os.kill(os.getpid(), 9)", status=-9)
    shutil.copytree(folder / "run/writers", store / "run/writers")
    (stored,) = store.glob("run/writers/*")
    os.utime(stored, (0, 0))
    command("rm", "run", "--store", store)
    command("rm", "run")
    assert tpuobs.runs(store) == tpuobs.runs(folder) == []


def test_a_dead_export_and_a_one_off_sync_skip_ahead_and_are_counted(
    folder, store, tmp_path, otlp, monkeypatch
):
    cap = 40_000
    monkeypatch.setenv("TPUOBS_MAX_JOURNAL_SIZE", str(cap))
    otlp.faults.always = "down"
    trainer = Trainer(folder, store=str(store), export=["otlp"])
    trainer.train()
    command("sync", "--store", tmp_path / "copy", "--timeout", "1s", status=1)
    trainer.train(20)
    assert layout.bytes_used(folder, layout.JOURNAL) > cap
    sidecar = SidecarProcess("--collector", "none")
    eventually(lambda: layout.bytes_used(folder, layout.JOURNAL) <= 0.75 * cap)
    assert layout.bytes_used(folder, layout.JOURNAL) > 0.5 * cap  # they lose no more than they must
    trainer.writer.close()
    otlp.faults.always = None
    outcomes = command_json("sync", "--store", tmp_path / "copy")
    skipped = {row["destination"]: row["skipped_segments"].get("run", 0) for row in outcomes}
    assert (skipped[str(store)], stored_steps(store)) == (0, trainer.steps)
    freed = 21 - len([*folder.glob("run/journal/*.seg")])
    assert skipped[str(tmp_path / "copy")] == freed - 1
    received = {point.time_unix_nano for point in otlp.points("loss")}
    assert len(received) == trainer.steps - ROWS * skipped["otlp"] < trainer.steps
    assert f"otlp lacks {skipped['otlp']} segments" in command("show").stderr
    assert sidecar.page().value("sink_skipped_segments_total", sink="store") == 0


def test_a_second_store_frees_nothing_that_the_runs_own_lacks(folder, store, gcs, monkeypatch):
    monkeypatch.setenv("TPUOBS_MAX_JOURNAL_SIZE", "1000")
    gcs.faults.always = "denied"
    trainer = Trainer(folder, store=BUCKET)
    trainer.train(3)
    command("sync", "--store", store, status=1)
    mirror.Mirror(FolderStore(str(store))).tend(folder, [])
    assert len([*folder.glob("run/journal/*.seg")]) == 3
    gcs.faults.always = None
    command("sync")
    mirror.Mirror(FolderStore(str(store))).tend(folder, [])
    assert [*folder.glob("run/journal/*.seg")] == []
    trainer.writer.close()


def test_a_closing_run_does_not_wait_for_a_one_off_sync(store):
    source = """
        import subprocess
        with tpuobs.run(close_timeout=1000) as run:
            run.log({"loss": 1})
            run.flush()
            subprocess.run([sys.executable, "-m", "tpuobs", "sync", "--store", sys.argv[1]])
    """
    said = script(source, store, env={"TPUOBS_SIDECAR": 1}).stderr
    assert "is up to date" in said
    assert "not everything" not in said
