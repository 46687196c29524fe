import errno
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuobs.journal import cards, frames, segment
from tpuobs.journal.follower import Cursor, Follower
from tpuobs.journal.segment import NewerFormatError, Segment
from tpuobs.journal.writer import JournalWriter
from tpuobs.model import layout, records
from tpuobs.model.records import Card, Column, as_labels

any_text = st.text(st.characters(), max_size=8)
columns = st.lists(
    st.builds(Column, any_text, st.dictionaries(any_text, any_text, max_size=2).map(as_labels)),
    min_size=1,
    max_size=3,
    unique=True,
).map(tuple)
rows = columns.flatmap(lambda c: st.tuples(st.just(c), st.tuples(*[st.floats()] * (len(c) + 2))))
notes = st.builds(dict, kind=st.just("memo"), time=st.integers(0, 9), text=st.text(max_size=8))
flushes = st.lists(st.lists(rows | notes, max_size=4), max_size=6)

LOSS = (Column("loss"),)


def new_writer(folder, **options):
    return JournalWriter(folder, Card("ab12", "run"), **options)


def bits(numbers):
    return struct.pack(f"{len(numbers)}d", *numbers)


def read_all(follower):
    found_rows, found_notes = [], []
    while batch := follower.read():
        found_rows += [(t.columns, bits(row)) for t in batch.tables.values() for row in t.rows()]
        found_notes += batch.notes
    return found_rows, found_notes


def steps_of(content):
    return [row[0] for table in Segment.decode(content).tables.values() for row in table.rows()]


@pytest.mark.slow
@given(flushes, st.sampled_from([1, 300, 1 << 20]), st.booleans())
def test_any_records_round_trip_once_through_sealing(tmp_path_factory, written, size, follows):
    folder = tmp_path_factory.mktemp("run")
    writer, cursor = new_writer(folder, segment_bytes=size), Cursor()
    found_rows, found_notes = [], []

    def catch_up():  # a new follower each time, as after a restart
        follower = Follower(folder, "ab12", Cursor.from_json(cursor.to_json()))
        more_rows, more_notes = read_all(follower)
        found_rows.extend(more_rows)
        found_notes.extend(more_notes)
        return follower.cursor

    for flush in written:
        for record in flush:
            if isinstance(record, dict):
                writer.add_note(record)
            else:
                writer.add_row(record[0], record[1][0], record[1][1], record[1][2:])
        writer.flush()
        cursor = catch_up() if follows else cursor
    writer.close()
    catch_up()

    flat = [record for flush in written for record in flush]
    assert found_notes == [record for record in flat if isinstance(record, dict)]
    assert sorted(found_rows) == sorted((r[0], bits(r[1])) for r in flat if isinstance(r, tuple))


@pytest.fixture
def five_frames(tmp_path):
    """A live segment with a frame a step, and the offset at which each of those frames ends."""
    writer, tail, ends = new_writer(tmp_path), tmp_path / layout.tail_path("ab12"), []
    for step in range(5):
        writer.add_row(LOSS, step, 0.0, [0.5])
        writer.flush()
        ends.append(tail.stat().st_size)
    content = tail.read_bytes()
    writer.close()
    return content, ends


def test_a_cut_anywhere_keeps_every_whole_frame(five_frames):
    content, ends = five_frames
    for length in range(len(content)):
        assert steps_of(content[:length]) == [n for n, end in enumerate(ends) if end <= length]
        if length > ends[0]:
            assert bool(Segment.decode(content[:length]).torn_bytes) == (length not in ends)


@pytest.mark.parametrize("mask", [0x01, 0x80, 0xFF])
def test_a_flipped_byte_anywhere_loses_only_its_frame_and_is_reported(five_frames, mask):
    content, ends = five_frames
    size = ends[1] - ends[0]
    for at in range(len(content)):
        damaged = content[:at] + bytes([content[at] ^ mask]) + content[at + 1 :]
        assert steps_of(damaged) == [n for n, end in enumerate(ends) if not end - size <= at < end]
        decoded = Segment.decode(damaged)
        assert decoded.number == 0
        assert decoded.damaged_bytes + decoded.torn_bytes > 0


def test_damage_to_a_sealed_segment_loses_one_table(five_frames):
    decoded = Segment.decode(five_frames[0] + segment.encode_note({"kind": "memo", "time": 1}))
    sealed = decoded.sealed()
    for at in range(len(sealed)):
        damaged = Segment.decode(sealed[:at] + bytes([sealed[at] ^ 4]) + sealed[at + 1 :])
        assert damaged.tables == decoded.tables or damaged.notes == decoded.notes
        assert damaged.damaged_bytes + damaged.torn_bytes > 0


def test_zeroes_are_not_frames(five_frames):
    decoded = Segment.decode(five_frames[0] + bytes(4096))
    assert (len(decoded.tables[0]), decoded.torn_bytes) == (5, 4096)


def test_unknown_kinds_are_skipped_and_a_newer_major_version_is_refused(five_frames):
    later_minor = frames.encode(segment.HEADER, b'{"version":[1,9],"segment":0,"new":1}')
    decoded = Segment.decode(later_minor + frames.encode(200, b"new") + five_frames[0])
    assert (len(decoded.tables[0]), decoded.damaged_bytes) == (5, 0)
    with pytest.raises(NewerFormatError, match=r"format 2\.0"):
        Segment.decode(frames.encode(segment.HEADER, b'{"version":[2,0]}'))
    with pytest.raises(NewerFormatError):
        cards.decode_card(frames.encode(segment.CARD, b'{"version":[2,0]}'))


@given(
    st.integers(0, 8), st.binary(min_size=1, max_size=40) | st.sampled_from([b"[]", b"{}", b"1"])
)
def test_a_well_framed_payload_of_nonsense_never_raises(kind, payload):
    content = frames.encode(kind, payload)
    assert Segment.decode(content).notes == []
    assert cards.decode_card(content) is None


@pytest.mark.parametrize("room", range(0, 420, 13))
def test_a_write_that_fails_part_way_is_finished_later_without_repeats(tmp_path, monkeypatch, room):
    writer, follower, real = new_writer(tmp_path), Follower(tmp_path, "ab12"), os.pwrite

    def filling(descriptor, data, offset):
        if offset >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data[: room - offset], offset)

    for name in "abc":
        writer.add_row((Column(name),), 1, 0.0, [2.0])
        writer.add_note({"kind": "memo", "time": 1, "name": name})
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "pwrite", filling)
        writer.flush()
    early_rows, early_notes = read_all(follower)
    writer.flush()
    late_rows, late_notes = read_all(follower)
    writer.close()
    assert sorted(columns[0].name for columns, _ in early_rows + late_rows) == ["a", "b", "c"]
    assert [note["name"] for note in early_notes + late_notes] == ["a", "b", "c"]


def test_a_follower_steps_over_freed_segments(tmp_path):
    writer = new_writer(tmp_path, segment_bytes=1)
    for step in range(4):
        writer.add_row(LOSS, step, 0.0, [0.5])
        writer.flush()
    writer.close()
    for number in (0, 1):
        (tmp_path / layout.sealed_path("ab12", number)).unlink()
    found, _ = read_all(Follower(tmp_path, "ab12"))
    assert [struct.unpack("3d", row)[0] for _, row in found] == [2, 3]


def test_a_note_or_card_of_the_wrong_shape_is_damage():
    compiled = records.event("compile", 1.0, 0, {"function": "f", "seconds": 1.0})
    wrong = [compiled | {"fields": {}}, compiled | {"step": "1"}, {"kind": "config", "time": 1}]
    decoded = Segment.decode(b"".join(map(segment.encode_note, [compiled, *wrong])))
    assert (decoded.notes, decoded.damaged_bytes > 0) == ([compiled], True)
    assert cards.decode_card(cards.encode_card(Card("ab12", "run")))
    fields = [{"writer": "../x"}, {"rank": None}, {"seen": 1e300}, {"dropped": {"a": "b"}}]
    fields += [{"export": [1]}, {"totals": {"a": [1]}}, {"totals": {"a": [1, "b"]}}, {"chips": "1"}]
    for field in fields:
        assert not cards.decode_card(cards.encode_card(Card(**{"writer": "a", "run": "r"} | field)))
