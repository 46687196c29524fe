"""Real JAX, libtpu, Ray, XProf, Prometheus and the GCS client, end to end."""

import shutil
import sys
import tempfile

import pytest

import tpuobs
from support.processes import (
    ROOT,
    SidecarProcess,
    detached_sidecars,
    eventually,
    finish,
    script,
    start,
    start_script,
    wait_for_line,
)
from support.prometheus import Prometheus, promtool

PROFILED = """
    import jax.numpy as jnp
    with tpuobs.run("profiled", id="profiled", store="gs://bucket/runs", sidecar=True) as run:
        with run.profile("matmul"):
            run.log({"loss": (jnp.ones((64, 64)) @ jnp.ones((64, 64))).mean()})
    print(*sys.modules)
"""


@pytest.fixture
def ray_home(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        monkeypatch.setenv("RAY_TMPDIR", short)  # socket paths have a length limit
        monkeypatch.setenv("RAY_ADDRESS", "local")
        yield


def test_the_demo_learns_on_two_ranks_and_xprof_opens_its_trace(folder, tmp_path, ray_home):
    from xprof.convert import raw_to_tool_data

    demo = start(
        sys.executable, ROOT / "examples/train_ray.py", "--steps", 60, env={"TPUOBS_SIDECAR": 1}
    )
    printed = finish(demo).stdout
    (summary,) = tpuobs.runs()
    assert (summary.status, summary.ranks, summary.attempts) == ("finished", 2, 1)
    loss = tpuobs.load(summary.id).series("loss", rank=1).values
    assert len(loss) == 60
    assert loss[-10:].mean() < 0.7 * loss[0]
    assert "No TPU was found" in printed
    assert not tpuobs.load(summary.id).to_pandas().name.str.startswith("tpu/").any()

    (capture,) = folder.glob("*/plugins/profile/*")
    assert str(capture) in printed
    traces = [str(path) for path in shutil.copytree(capture, tmp_path / "copy").iterdir()]
    assert len(traces) == 2
    assert raw_to_tool_data.xspace_to_tool_data(traces, "overview_page", {})[0]


def test_the_short_example_runs():
    finish(start(sys.executable, ROOT / "examples/train.py"))
    loss = tpuobs.load("identity").series("loss").values
    assert loss[-1] < loss[0] / 100


def test_prometheus_answers_with_the_values_that_went_in(libtpu, runtime, tmp_path):
    sidecar = SidecarProcess("--no-collector", "runtime")
    prometheus = Prometheus(tmp_path, [sidecar.address])
    with tpuobs.run("scraped", id="scraped") as run:
        for step in range(30_000):
            run.log({"loss": 2.5, 'odd "name"\n': 1, "train.x": 1, "train_x": 2}, step)
        run.flush()
        step_time = tpuobs.load(run.id).series("perf/step_time").values[-1]
        eventually(
            lambda: prometheus.query("tpuobs_run_step == 29999 and on() tpuobs_tpu_hbm_used_bytes")
        )
        ((labels, loss),) = prometheus.query('tpuobs_run_value{name="loss"}')
        assert (loss, labels["run"], labels["rank"], labels["job"]) == (
            2.5,
            "scraped",
            "0",
            "tpuobs",
        )
        assert eventually(lambda: prometheus.query(f"tpuobs_run_step_time_seconds == {step_time}"))
        assert len(prometheus.query("tpuobs_run_value")) == 4
        joined = "tpuobs_tpu_duty_cycle_ratio * on(instance) group_left(run) tpuobs_run_info"
        duty = {
            (labels["run"], labels["chip"]): value for labels, value in prometheus.query(joined)
        }
        assert duty == {("scraped", str(chip)): (50 + chip) / 100 for chip in range(4)}
        assert not prometheus.query('{exported_instance!=""} or {exported_job!=""}')
        promtool("check", "metrics", text=sidecar.page().text)


def test_the_trace_reaches_gcs_with_no_cloud_client_in_the_trainer(gcs_emulator, folder):
    from google.cloud import storage

    modules = script(PROFILED).stdout.split()
    assert not [
        m for m in modules if m.startswith(("grpc", "google.cloud", "google.auth", "libtpu.sdk"))
    ]
    eventually(lambda: not detached_sidecars(folder))
    (local,) = folder.rglob("*.xplane.pb")
    uploaded = storage.Client().bucket("bucket").blob(f"runs/{local.relative_to(folder)}")
    assert uploaded.download_as_bytes() == local.read_bytes()
    assert tpuobs.load("profiled", "gs://bucket/runs").series("loss").values.tolist() == [64]
    assert [run.id for run in tpuobs.runs("gs://bucket/runs")] == ["profiled"]


def test_the_sidecar_outlives_ray_workers_and_finishes_their_uploads(gcs, folder, ray_home):
    gcs.faults.always = "down"
    driver = start_script("""
        import ray
        from pathlib import Path

        def work(name):
            import jax.numpy as jnp
            run = tpuobs.run(id=name, store="gs://bucket", sidecar=True, close_timeout=1)
            with run.profile():
                run.log({"loss": jnp.ones(8).sum()})
            run.flush()
            while not list(Path(os.environ["TPUOBS_DIR"], name).glob(".local/sent/*/*")):
                time.sleep(0.1)

        @ray.remote(num_cpus=0)
        class Worker:
            def train(self, name):
                work(name)

        ray.init(num_cpus=1, include_dashboard=False)
        killed, left = Worker.remote(), Worker.remote()
        exits = ray.remote(max_calls=1)(work).remote("exits")
        ray.get([exits, killed.train.remote("killed"), left.train.remote("shut-down")])
        ray.kill(killed)
        ray.shutdown()
        print("ready")
    """)
    wait_for_line(driver)
    finish(driver)
    assert not gcs.objects
    gcs.faults.always = None
    eventually(lambda: not detached_sidecars(folder))
    assert len(gcs.names("*.xplane.pb")) == 3
    for name in ("exits", "killed", "shut-down"):
        run = tpuobs.load(name, "gs://bucket")
        assert run.series("loss").values.tolist() == [8]
        assert run.status != "running"
