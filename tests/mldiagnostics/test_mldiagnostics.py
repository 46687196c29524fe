"""Scripts in the shape of Google's walkthrough and of MaxText, with only the import changed."""

import pytest

import tpuobs
from support.processes import script
from tpuobs.mldiagnostics import metrics
from tpuobs.mldiagnostics.metric_types import MetricType


def test_the_walkthroughs_calls_on_two_hosts_whose_names_differ(tmp_path):
    walkthrough = """
        import jax.numpy as jnp, numpy as np
        from tpuobs.mldiagnostics import machinelearning_run, metric_types, metrics, xprof
        run = machinelearning_run(
            name=f"test-{time.time()}", run_group="tests", configs={"epochs": 2},
            gcs_path=sys.argv[1], log_system_metrics=True, region="us-east5", run_workload_id="w/1",
        )
        run.configs.update({"seed": 3})
        for step in range(3):
            metrics.record_metrics(
                [
                    {"metric_name": metric_types.MetricType.LOSS, "value": jnp.float32(step)},
                    {"metric_name": metric_types.MetricType.STEP_TIME, "value": 1.25},
                    {"metric_name": metric_types.MetricType.MFU, "value": np.float32(55)},
                    {"metric_name": "ACCURACY", "value": [100, 0], "step": step + 10},
                    {"metric_name": "phase", "value": "warm-up"},
                ],
                step=step,
            )
        with xprof():
            jnp.ones(4).sum()
        print(run.name)
    """
    store = tmp_path / "store"
    hosts = [{"RANK": n, "TPUOBS_SIDECAR": 1, "TPUOBS_CLOSE_TIMEOUT": 100} for n in (0, 1)]
    (name,) = {script(walkthrough, store, env=host).stdout.strip() for host in hosts}
    run = tpuobs.load(name, store)
    assert (run.status, run.config) == ("finished", {"epochs": 2, "seed": 3})
    assert run.series("loss", rank=1).values.tolist() == [0, 1, 2]
    assert (run.series("step_time").values[0], run.series("mfu").values[0]) == (1.25, 55)
    assert run.series("ACCURACY", labels={"index": 1}).steps.tolist() == [10, 11, 12]
    assert "warm-up" in [event["fields"].get("message") for event in run.events]
    assert len([*store.glob("*/plugins/profile/step-2/*.xplane.pb")]) == 2


def test_maxtexts_calls(folder):
    script(
        """
        import jax.numpy as jnp
        import tpuobs.mldiagnostics as mldiag
        mldiag.machinelearning_run(
            name="maxtext", run_group="", configs={"hf_access_token": "x", "dtype": jnp.bfloat16},
            gcs_path="", on_demand_xprof=True, log_system_metrics=True, region=None,
        )
        here, elsewhere = mldiag.xprof(process_index_list=[0]), mldiag.xprof(process_index_list=[1])
        for step in range(0, 300, 100):
            for profiler in (here, elsewhere):
                profiler.start()
                profiler.start()
            for name in (mldiag.metric_types.MetricType.LOSS, "perf/step_time_seconds"):
                mldiag.metrics.record(name, jnp.float32(step), step=step)
            for profiler in (here, here, elsewhere):
                profiler.stop()
        sys.exit(3)
    """,
        status=3,
    )
    (summary,) = tpuobs.runs()
    assert (summary.status, summary.attempts, summary.last_step) == ("failed", 1, 200)
    run = tpuobs.load("maxtext")
    assert run.series("perf/step_time_seconds").steps.tolist() == [0, 100, 200]
    assert run.config["hf_access_token"] == "***"
    assert len([*folder.glob("*/plugins/profile/*/*-0.xplane.pb")]) == 3


def test_there_are_19_metric_types_named_in_lower_case():
    assert [member.value for member in MetricType] == [member.name.lower() for member in MetricType]
    assert len(MetricType) == 19


def test_text_alone_and_an_empty_log_advance_no_step():
    with tpuobs.run("text") as run:
        for _ in range(2):
            metrics.record("phase", "warm-up")
            run.log({})
        run.log({}, 7)
        metrics.record("loss", 1.0)
    assert tpuobs.load("text").series("loss").steps.tolist() == [0]


def test_an_item_that_is_no_dict_is_left_out_with_a_warning(capsys):
    with tpuobs.run() as run:
        metrics.record_metrics([3, {"metric_name": "loss", "value": 2.0}], step=0)
    assert "a list of dicts" in capsys.readouterr().err
    assert tpuobs.load(run.id).series("loss").values.tolist() == [2.0]


def test_tokens_and_flops_come_from_maxtexts_records_and_the_store_from_the_variable(tmp_path):
    loop = """
        import jax
        from tpuobs.mldiagnostics import machinelearning_run, metrics
        machinelearning_run("maxtext", gcs_path=sys.argv[1])
        jax.devices()
        for step in range(5):
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                time.sleep(0.02)
        metrics.record("perf/per_device_tokens", 100, step=4)
        metrics.record("perf/per_device_tflops", 0.5, step=4)
    """
    variables = {"TPUOBS_STORE": tmp_path / "store", "TPUOBS_PEAK_FLOPS": 1e15}
    variables |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    said = script(loop, tmp_path / "its own", env=variables).stderr
    assert f"mirrored to {tmp_path / 'store'}" in said
    (run,) = tpuobs.runs()
    assert run.tokens_per_second == pytest.approx(200 / run.step_time)
    assert run.mfu == pytest.approx(1e12 / run.step_time / 1e15)


def test_a_project_and_a_bucket_only_warn_where_their_extra_is_missing():
    said = script("""
        from tpuobs.mldiagnostics import machinelearning_run, metrics
        sys.path[:] = [entry for entry in sys.path if not entry.endswith("-packages")]
        os.environ["TPUOBS_SIDECAR"] = "1"
        machinelearning_run("base", project="my-project", gcs_path="gs://bucket/runs")
        metrics.record("loss", 1.0, step=0)
    """).stderr
    assert said.count("needs the 'gcp' extra") == 2
    assert tpuobs.load("base").series("loss").values.tolist() == [1]
