"""A run with files missing says so, and a whole one says nothing."""

import os
import shutil
import time

import pytest

import tpuobs
from support.journals import card
from support.processes import ROOT, command, command_json
from tpuobs.journal import cards, frames
from tpuobs.journal.writer import JournalWriter
from tpuobs.model import layout
from tpuobs.model.records import Column
from tpuobs.reading.history import open_history


def problems(store, run="run"):
    history = open_history(run, store)
    history.journals()
    return history.problems


def record(folder, written, segments=3):
    """Seals that many segments, and leaves the writer open with two rows in its tail."""
    writer, step = JournalWriter(folder / written.run, written, segment_bytes=600), 0
    while len(writer.sealed_records) < segments:
        writer.add_row((Column("loss"),), step, step, [1.0])
        writer.flush()
        step += 1
    for later in (step, step + 1):
        writer.add_row((Column("loss"),), later, later, [1.0])
        writer.flush()
    writer.write_card()
    return writer


def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "store", ignore=shutil.ignore_patterns(".local"))


@pytest.fixture
def store(folder, tmp_path):
    """Two attempts of two ranks. The first attempt was killed, and so has tails."""
    first = [card(rank, status="lost", world_size=2) for rank in range(2)]
    writers = [record(folder, written) for written in first]
    for earlier in first:
        later = card(earlier.rank, 900, world_size=2, follows=earlier.writer)
        record(folder, later).close()
    record(folder, card(role="sidecar", serves=later.writer), segments=0).close()
    yield copied(folder, tmp_path)
    for writer in writers:
        writer.close()


def first_frames(content):
    return b"".join(frames.encode(*frame) for frame in frames.scan(content).frames[:2])


CHANGES = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "cut in a frame": lambda path: path.write_bytes(path.read_bytes()[:90]),
    "cut between frames": lambda path: path.write_bytes(first_frames(path.read_bytes())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_harm_to_any_one_file_is_reported(store, change):
    assert problems(store) == []
    files = [path for path in store.rglob("*") if path.is_file()]
    assert len(files) == 22
    for path in files:
        if change == "cut between frames" and path.suffix == ".card":
            continue  # a card is one frame
        content = path.read_bytes()
        CHANGES[change](path)
        assert problems(store), path
        path.write_bytes(content)


def test_a_rank_or_an_attempt_that_left_no_file_is_reported(store):
    first, second = open_history("run", store).attempts
    for path in store.rglob(f"{second.trainers[0].writer}*"):
        path.unlink()
    assert any("no record of 1 of its 2 ranks" in problem for problem in problems(store))
    for path in [p for gone in first.trainers for p in store.rglob(f"{gone.writer}*")]:
        path.unlink()
    assert any(first.trainers[1].writer in problem for problem in problems(store))


def test_a_resumed_run_names_the_attempt_before(folder):
    for _ in range(2):
        with tpuobs.run(id="run") as run:
            run.log({"loss": 1.0}, 0)
    first, second = (attempt.trainers[0] for attempt in open_history("run").attempts)
    assert (first.follows, second.follows) == (None, first.writer)


def test_every_reader_passes_the_report_on(store):
    last = open_history("run", store).attempts[-1].trainers[0]
    (store / "run" / layout.sealed_path(last.writer, 3)).unlink()
    said = "Rank 0 of attempt 2 lacks 1 segment. Copy the run again"
    assert said in command_json("show", "run", "--store", store)["problems"][0]
    assert any(said in note for note in command_json("doctor", "run", "--store", store)["notes"])
    assert said in command("dump", "run", "--store", store).stderr
    with pytest.warns(UserWarning, match=said):
        tpuobs.load("run", store).series("loss")


def test_a_live_run_whose_ranks_and_cards_are_still_arriving_is_whole(folder, tmp_path):
    writers = [record(folder, card(rank, status="running", world_size=3)) for rank in range(2)]
    assert problems(folder) == []
    store = copied(folder, tmp_path)
    (store / "run" / layout.card_path(writers[1].card.writer)).unlink()
    assert problems(store) == []
    for path in store.glob("run/journal/*"):
        os.utime(path, (0, time.time() - 1000))
    assert "lacks 1 readable card" in problems(store)[0]
    for writer in writers:
        writer.close()


def test_one_hosts_folder_and_a_neighbouring_run_lack_nothing(folder):
    for day in range(2):
        record(folder, card(0, day * 86400, world_size=2)).close()
    assert problems(folder, "run~1") == problems(folder, "run~2") == []


def test_freed_segments_are_said_to_be_in_the_store(folder):
    record(folder, card(store="gs://bucket/runs")).close()
    for path in folder.glob("run/journal/*"):
        path.unlink()
    (problem,) = problems(folder)
    assert "lacks 4 segments. Segments are freed here once they are in gs://bucket/runs" in problem


def test_format_1_0_is_whole_until_a_file_is_emptied(tmp_path):
    store = shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "store")
    assert problems(store, "kept") == []
    for path in [*store.rglob("*.seg"), *store.rglob("*.card")]:
        content = path.read_bytes()
        path.write_bytes(b"")
        assert problems(store, "kept"), path
        path.write_bytes(content)


def test_a_card_that_claims_a_vast_number_of_segments_is_reported_at_once(folder):
    written = card()
    record(folder, written).close()
    written.segments = 2**60
    (folder / "run" / layout.card_path(written.writer)).write_bytes(cards.encode_card(written))
    assert f"lacks {2**60 - 4:,} segments" in problems(folder)[0]
