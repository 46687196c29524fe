"""Captures that are asked for from outside, while real JAX processes run."""

import json
import re

import psutil
import pytest

import tpuobs
from support.processes import (
    command,
    command_json,
    eventually,
    fetch,
    finish,
    start_command,
    start_script,
    wait_for_line,
)

STORE = "gs://bucket/runs"

TRAINER = """
    import contextlib
    from standins import device
    from tpuobs.recording.profiling.on_demand import OnDemand

    look, delay, marks = OnDemand.look, float(sys.argv[1]), sys.argv[2] == "marks"
    OnDemand.look = lambda self: (time.sleep(delay), look(self))
    state = device.warmed_up()
    with tpuobs.run("asked", store="gs://bucket/runs", sidecar=True) as run:
        for step in range(10**9):
            with run.step(step) if marks else contextlib.nullcontext():
                state, loss = device.step(state, 0.05, 0.0)
                if marks or step % 10 == 0:
                    run.log({"loss": loss}, step)
"""


@pytest.mark.parametrize("loop", ["marks", "logs"])
def test_two_processes_on_one_host_name_capture_the_same_steps(
    gcs_emulator, device, tmp_path, loop
):
    for rank, delay in enumerate((0, 3)):
        start_script(
            TRAINER,
            delay,
            loop,
            env={"RANK": rank, "WORLD_SIZE": 2, "TPUOBS_DIR": tmp_path / str(rank)},
        )
    eventually(lambda: (run := tpuobs.runs(STORE)[0]).ranks == 2 and run.step_time)
    asked = command_json("profile", "capture", "asked", "--steps", 4, "--wait", "--store", STORE)
    assert [outcome["state"] for outcome in asked["ranks"]] == ["done", "done"]
    (capture,) = command_json("profile", "list", "asked", "--store", STORE)
    first, last = asked["first_step"], asked["first_step"] + (3 if loop == "marks" else 9)
    assert (capture["first_step"], capture["last_step"]) == (first, last)
    assert len({outcome["path"].rpartition("/")[0] for outcome in capture["ranks"]}) == 1
    summary = command_json("profile", "summary", "asked", "--store", STORE)
    assert [step["step"] for step in summary["steps"]][:4] == (
        [*range(first, last + 1)] if loop == "marks" else [first]
    )
    assert summary["ops"][0]["count"] == 2 * (last - first + 1)

    opened = start_command("profile", "open", "asked", "--store", STORE)
    url = re.search(r"http://\S+", opened.stdout.readline())[0] + "data/plugin/profile"
    (viewer,) = psutil.Process(opened.pid).children()
    try:
        (name,) = json.loads(fetch(f"{url}/runs"))
        hosts = json.loads(fetch(f"{url}/hosts?run={name}&tag=trace_viewer@"))
        assert sorted(host["hostname"][-2:] for host in hosts) == ["-0", "-1"]
        listening = {c.laddr.ip for c in viewer.net_connections() if c.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    finally:
        opened.terminate()
    finish(opened)
    assert not viewer.is_running()


def test_seconds_work_on_a_stuck_job_and_a_stalled_store_holds_up_no_step(gcs, device, folder):
    gcs.faults.always = "stall"
    trainer = start_script("""
        from standins import device
        with tpuobs.run("stuck", store="gs://bucket", sidecar=True) as run:
            with run.profile("early"):
                state = device.warmed_up()
            print("ready")
            float(device.step(state, 600.0, 0.0)[1])
    """)
    wait_for_line(trainer)
    assert "not timed a step" in command("profile", "capture", "stuck", status=1).stderr
    assert (
        "no running rank 5"
        in command("profile", "capture", "stuck", "--ranks", "5", status=2).stderr
    )
    assert "done" in command("profile", "capture", "stuck", "--seconds", "500ms", "--wait").stdout

    def uploads():
        return [c["ranks"][0]["upload"] for c in command_json("profile", "list", "stuck")]

    assert uploads() == ["waiting", "waiting"]
    gcs.faults.always = None
    eventually(lambda: uploads() == ["uploaded", "uploaded"])
    trainer.kill()
    trainer.wait()
    assert "is lost" in command("profile", "capture", "stuck", status=1).stderr
