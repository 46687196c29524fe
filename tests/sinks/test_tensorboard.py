from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tpuobs
from support.processes import command


def scalars(folder, tag):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def test_the_real_tensorboard_reads_them_locally_and_in_the_store(folder, tmp_path):
    with tpuobs.run(
        id="board", export="tensorboard", store=tmp_path / "store", config={"a": 1}
    ) as run:
        run.log({"loss": 0.5}, 0)
        run.flush()
        command("sync")
        (file,) = (folder / "board").glob("events.*")
        file.write_bytes(file.read_bytes() + b"\xff\x00\x00\x00\x00\x00\x00\x00torn")
        for step in range(1, 60_000):  # into a second segment
            run.log({"loss": step}, step)
    command("sync")
    for root in (folder, tmp_path / "store"):
        assert scalars(root / "board", "loss") == [(0, 0.5), *((n, n) for n in range(1, 60_000))]
    assert EventAccumulator(str(folder / "board")).Reload().Tags()["tensors"] == ["config"]


def test_a_store_that_is_named_later_gets_them_too(folder, tmp_path):
    with tpuobs.run(id="board", export="tensorboard") as run:
        run.log({"loss": 0.5}, 0)
    command("sync")
    command("sync", "--store", tmp_path / "store")
    for root in (folder, tmp_path / "store"):
        assert scalars(root / "board", "loss") == [(0, 0.5)]
    assert not [*(folder / "board/.local").rglob("events.*")]
