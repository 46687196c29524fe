"""A job hears, while it runs, that its data is not getting out; and no clock makes it lie."""

import logging

import pytest

import tpuobs
from support.processes import (
    Page,
    command,
    command_json,
    eventually,
    fetch,
    free_port,
    script,
    start_script,
)
from tpuobs.collectors import base, host
from tpuobs.model import back_off
from tpuobs.model.sidecar_options import Options
from tpuobs.reading.history import open_history
from tpuobs.recording.monitors import delivery_watch
from tpuobs.sidecar.polling import Polling

STORE = "gs://bucket/runs"


def warnings():
    events = open_history("run").events
    return [event["fields"]["message"] for event in events if event["name"] == "warning"]


def test_a_refusing_store_is_reported_in_its_own_words_until_it_relents(gcs, capfd):
    gcs.faults.always = "denied"
    with tpuobs.run(id="run", store=STORE, sidecar=True) as run:
        run.log({"loss": 1})
        (warning,) = eventually(warnings)
        assert f"cannot send to {STORE}" in warning
        assert "The server said: the stand-in refused. Grant roles/storage.objectUser" in warning
        assert warning in capfd.readouterr().err
        assert "the stand-in refused" in command("show").stderr
        assert any("the stand-in refused" in note for note in command_json("doctor")["notes"])
        gcs.faults.always = None
        command("sync")
        eventually(lambda: warnings()[1:] == [f"can send to {STORE} again."])
    for store in (None, STORE):
        assert command_json("show", *(["--store", store] if store else []))["problems"] == []


def test_a_closing_run_waits_for_a_store_that_has_come_back(gcs, capfd):
    gcs.faults.always = "denied"
    with tpuobs.run(id="run", store=STORE, sidecar=True, close_timeout=100) as run:
        run.log({"loss": 1})
        eventually(warnings)
        gcs.faults.always = None
    assert "not everything" not in capfd.readouterr().err
    assert tpuobs.runs(STORE)[0].status == "finished"


def test_a_reader_of_the_store_learns_of_an_export_that_is_down(otlp, tmp_path, monkeypatch):
    monkeypatch.setattr(delivery_watch, "_PATIENCE", 0.0)
    otlp.faults.always = "down"
    with tpuobs.run(id="run", store=tmp_path / "store", export="otlp", sidecar=True) as run:
        run.log({"loss": 1})
        eventually(warnings)
    command("sync", "--timeout", "1s", status=1)
    (problem,) = command_json("show", "--store", tmp_path / "store")["problems"]
    assert problem.startswith("Rank 0 of attempt 1 warned: cannot send to otlp: ")


@pytest.fixture
def broken_sidecar(tmp_path, monkeypatch):
    """It gets as far as taking its lock."""
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/psutil.py").write_text("raise ImportError('psutil is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))


def test_a_sidecar_that_cannot_start_is_reported_with_its_reason(broken_sidecar, monkeypatch):
    monkeypatch.setattr(back_off, "SIDECAR_START", back_off.BackOff(2.0, 2.0))
    with tpuobs.run(id="run", sidecar=True):
        (warning,) = eventually(warnings)
    assert "does not stay up (ImportError: psutil is broken)" in warning
    history = open_history("run")
    history.journals()
    assert history.problems == [f"Rank 0 of attempt 1 warned: {warning}"]


def test_a_short_run_says_at_its_close_that_the_sidecar_crashed(broken_sidecar, tmp_path):
    code = f"tpuobs.run(sidecar=True, store={str(tmp_path / 'store')!r}, close_timeout=4)"
    assert "The sidecar ended (ImportError: psutil is broken)" in script(code).stderr


def test_a_failing_collector_is_one_error_and_a_missing_tpu_is_none(folder, monkeypatch, caplog):
    def poll(self):
        polls.append(self)
        if len(polls) % 2:
            raise RuntimeError("no such counter")
        return base.Poll(problem=base.NO_WORKLOAD)

    polls = []
    monkeypatch.setattr(host.Host, "poll", poll)
    polling = Polling(Options(folder, interval=0.01, collector=("host",)))
    eventually(lambda: len(polls) > 5)
    polling.stop()
    errors = [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]
    assert errors == ["host: RuntimeError('no such counter')"]


def test_a_step_of_the_wall_clock_changes_no_age_and_hides_no_ending(tmp_path):
    stepped, port = tmp_path / "stepped", free_port()
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\nreal = time.time\n"
        f"time.time = lambda: real() + 3000 * os.path.exists({str(stepped)!r})\n"
    )
    source = f"""
        with tpuobs.run(sidecar=True, export="prometheus", listen={port}) as run:
            for step in range(10**9):
                with run.step(step):
                    time.sleep(0.02)
                if os.path.exists({str(tmp_path / "stop")!r}):
                    break
    """

    def page_where(condition):
        def look():
            page = Page(fetch(f"http://127.0.0.1:{port}/metrics"))
            return page if condition(page) else None

        return eventually(look)

    start_script(source, env={"PYTHONPATH": tmp_path})
    page_where(lambda page: page.value("run_step"))
    stepped.touch()
    before = page_where(lambda page: page.value("run_step")).value("run_step")
    page = page_where(lambda page: page.value("run_step") > before + 100)
    assert page.value("run_step_age_seconds") < 1000
    assert page.value("collector_success", collector="host") == 1
    (tmp_path / "stop").touch()
    assert page_where(lambda page: page.value("run_status", status="finished"))
