import csv
import io
import math

import pyarrow.parquet
import pytest

import tpuobs
from support.processes import ROOT, command, command_json, finish, start_command

FIELDS = ["attempt", "rank", "host", "step", "time", "name", "labels", "value"]


@pytest.fixture
def recorded():
    with tpuobs.run("[bold]demo\x1b[2J", id="demo", group="g", config={"rate": 0.1}) as run:
        for step, loss in enumerate((2.0, math.nan)):
            run.log({"loss": loss, "=cmd()": -1}, step)
        run.log({"norm": 1}, 1, labels={"layer": "a,b"})


def test_runs_and_show(recorded):
    (run,) = command_json("runs")
    expected = {"id": "demo", "group": "g", "status": "finished", "attempts": 1, "ranks": 1}
    assert (expected | {"last_step": 1, "loss": "NaN"}).items() <= run.items()
    assert command_json("show", "latest")["config"] == {"rate": 0.1}
    printed = command("show", "demo").stdout + command("runs").stdout
    assert "norm{layer=a,b}" in printed
    assert "\x1b" not in printed


def test_csv_keeps_users_text_as_text_and_numbers_as_numbers(recorded):
    rows = list(csv.DictReader(io.StringIO(command("dump", "demo", "--format", " CSV").stdout)))
    assert list(rows[0]) == FIELDS
    assert [row["value"] for row in rows if row["name"] == "'=cmd()"] == ["-1.0", "-1.0"]
    assert [row["value"] for row in rows if row["name"] == "loss"] == ["2.0", "NaN"]
    assert [row["labels"] for row in rows if row["name"] == "norm"] == ['{"layer": "a,b"}']


def test_parquet_and_pandas_agree(recorded, tmp_path):
    command("dump", "demo", "-o", tmp_path / "out.parquet")
    table, frame = (
        pyarrow.parquet.read_table(tmp_path / "out.parquet"),
        tpuobs.load("demo").to_pandas(),
    )
    assert table.column_names == list(frame.columns) == FIELDS
    assert table["value"].null_count == 0
    assert table.to_pandas().equals(frame)
    piped = start_command("dump", "demo", "--format", "parquet", text=False)
    assert pyarrow.parquet.read_table(io.BytesIO(finish(piped).stdout)).num_rows == len(frame)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["show", "dem0"], 1, "Did you mean 'demo'?"),
        (["show", "../demo"], 1, "There is no run"),
        (["show", "demo", "--store", "/no/such"], 1, "There are no runs in /no/such"),
        (["runs", "--store", "s3://x"], 2, "gs://bucket/path or a folder"),
        (["dump", "demo", "--format", "xml"], 2, "not one of"),
        (["dump", "demo", "-o", "/no/such/file"], 1, "No such file"),
        (["nonsense"], 2, "No such command"),
    ],
)
def test_errors_are_a_sentence_and_an_exit_code(recorded, arguments, status, said):
    printed = command(*arguments, status=status).stderr
    assert said in printed
    assert "Traceback" not in printed


def test_rm_refuses_a_live_run(folder):
    with tpuobs.run(id="live"):
        assert "still running" in command("rm", "live", status=1).stderr
    command("rm", "live")
    assert not (folder / "live").exists()


def test_rm_from_a_store_says_how_to_remove_the_local_copy(recorded, folder, tmp_path):
    store = {"TPUOBS_STORE": tmp_path / "store"}
    command("sync", env=store)
    advice = command("rm", "demo", env=store).stdout.rpartition(": tpuobs ")[2]
    assert "remains" not in command(*advice.split(), env=store).stdout
    assert not (folder / "demo").exists()


def test_after_a_rollback_the_last_value_is_the_latest_attempts():
    for steps in (range(30), range(10, 15)):
        with tpuobs.run(id="resumed") as run:
            for step in steps:
                run.log({"loss": step}, step)
    (loss,) = command_json("show", "resumed")["metrics"]
    assert (loss["step"], loss["last"], command_json("runs")[0]["loss"]) == (14, 14, 14)


def test_a_run_stored_in_format_1_reads_whole():
    """The files were written by tpuobs 0.1.0 and must never be regenerated."""
    store = ROOT / "tests/data/format-1"
    (summary,) = tpuobs.runs(store)
    assert (summary.attempts, summary.ranks, summary.status, summary.last_step) == (
        2,
        2,
        "finished",
        29,
    )
    run = tpuobs.load("kept", store)
    assert run.config == {"model": {"layers": 2}, "name": "größe"}
    assert run.series("loss").values.tolist() == [1000.0 * (1 + (n >= 10)) + n for n in range(30)]
    assert run.series("loss", rank=1, attempt=1).values.tolist() == [1100.0 + n for n in range(20)]
    assert run.series("norm", labels={"index": 1}).values[-1] == math.inf
    assert math.isnan(run.series("norm", labels={"index": 0}).values[-1])
    assert [e["fields"] for e in run.events if e["name"] == "note"] == [{"text": "hello"}] * 4
    assert len(run.series("perf/step_time")) > 20
    assert run.series("host/memory_total_bytes").values[0] > 0
