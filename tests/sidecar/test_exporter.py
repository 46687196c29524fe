"""The sidecar as a TPU exporter, with the real libtpu reading the stand-in."""

import ssl
import subprocess
import time
import urllib.error

import psutil
import pytest

import tpuobs
from standins.runtime import Runtime
from support.journals import card, write
from support.processes import (
    ROOT,
    Page,
    SidecarProcess,
    command,
    eventually,
    fetch,
    finish,
    program,
    script,
)
from support.prometheus import promtool
from tpuobs.sinks import prometheus_runs


def succeeds(page, collector="tpumonitoring"):
    return page.value("collector_success", collector=collector)


def duty_cycles(page):
    return page.by("tpu_duty_cycle_ratio", "chip")


def test_all_32_metrics_match_the_golden_page(libtpu, runtime):
    runtime.throttles = {chip: chip for chip in range(4)}
    runtime.links = {chip: 3 * chip for chip in range(4)}
    page = SidecarProcess("--no-collector", "runtime").page_where(succeeds)
    golden = Page((ROOT / "tests/data/tpu-metrics.prom").read_text())

    def chip_series(page):
        ours = (sample for sample in page.samples if sample.name.startswith("tpuobs_tpu_"))
        return {(s.name, str(sorted(s.labels.items()))): s.value for s in ours}

    assert len({sample.name for sample in golden.samples}) == 32
    assert chip_series(page) == pytest.approx(chip_series(golden), rel=1e-12, abs=0)


def test_the_sdk_is_told_where_the_host_agent_is_since_old_ones_look_elsewhere(libtpu, runtime):
    sidecar = SidecarProcess()
    sidecar.page_where(succeeds)
    (child,) = psutil.Process(sidecar.process.pid).children()
    assert child.environ()["VBAR_CONTROL_SERVICE_URL"] == "127.0.0.1:8353"


def test_with_both_collectors_no_series_is_there_twice(libtpu, runtime):
    page = SidecarProcess().page_where(lambda page: succeeds(page) and succeeds(page, "runtime"))
    series = [(sample.name, str(sorted(sample.labels.items()))) for sample in page.samples]
    assert len(series) == len(set(series))
    assert page.value("tpu_hlo_execution_distribution_seconds_count", core="tensor_core-1") == 100
    promtool("check", "metrics", text=page.text)


def test_without_the_sdk_the_runtime_supplies_the_same_gauges(runtime):
    page = SidecarProcess(env={"TPUOBS_NO_COLLECTOR": "TPUmonitoring"}).page_where(duty_cycles)
    assert duty_cycles(page) == {"0": 0.5, "1": 0.51, "2": 0.52, "3": 0.53}
    assert page.value("tpu_hbm_used_bytes", chip="3", device="3") == 4 << 30
    assert succeeds(page) is None


def test_readings_go_and_come_back_unaided_through_every_fault(libtpu):
    sidecar = SidecarProcess()

    def is_down(page):
        return succeeds(page) == succeeds(page, "runtime") == 0 and not duty_cycles(page)

    def is_up(page):
        return succeeds(page) == succeeds(page, "runtime") == 1 and len(duty_cycles(page)) == 4

    assert succeeds(sidecar.page_where(is_down), "host") == 1
    with Runtime() as runtime:
        sidecar.page_where(is_up)
        for mode in ("hang", "empty"):
            runtime.mode = mode
            sidecar.page_where(is_down)
            runtime.mode = "normal"
            sidecar.page_where(is_up)
        (child,) = psutil.Process(sidecar.process.pid).children()
        child.kill()
        sidecar.page_where(lambda page: succeeds(page) == 0)
        sidecar.page_where(is_up)
    sidecar.page_where(is_down)
    with Runtime():
        sidecar.page_where(is_up)
        (child,) = psutil.Process(sidecar.process.pid).children()
        sidecar.process.terminate()
        finish(sidecar.process)
        assert not child.is_running()


def test_readings_are_kept_with_each_live_run(libtpu, runtime):
    SidecarProcess()
    with tpuobs.run("one") as one, tpuobs.run("two", rank=3) as two:
        one.log({"loss": 1}, 41)
        for run in (one, two):
            eventually(lambda: tpuobs.load(run.id).series("host/cpu_utilization_ratio"))  # noqa: B023
        duty = eventually(
            lambda: tpuobs.load("two").series("tpu/duty_cycle_ratio", rank=3, labels={"chip": 2})
        )
        assert duty.values[0] == 0.52
        assert len(set(duty.times)) == len(duty)
        eventually(lambda: tpuobs.load("one").series("host/memory_used_bytes").steps[-1] == 41)


def test_manners(tmp_path):
    sidecar = SidecarProcess()
    page = sidecar.page_where(lambda page: page.value("host_cpu_utilization_ratio") is not None)
    assert page.value("build_info", version=tpuobs.__version__) == 1
    assert page.value("host_memory_total_bytes") == psutil.virtual_memory().total
    assert page.value("collector_duration_seconds", collector="host") > 0
    assert not [sample for sample in page.samples if sample.name.startswith("tpuobs_tpu_")]
    assert fetch(f"http://{sidecar.address}/healthz") == "ok\n"
    assert 'href="metrics"' in fetch(f"http://{sidecar.address}/")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(f"http://{sidecar.address}/other")
    taken = command("sidecar", "--listen", sidecar.address, "--dir", tmp_path / "other", status=2)
    assert f"Cannot listen on {sidecar.address}" in taken.stderr
    assert "not one of" in command("sidecar", "--collector", "gpu", status=2).stderr


def test_tls(tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = [
        program("openssl", "apt-get install openssl"),
        "req",
        "-x509",
        "-nodes",
        "-subj",
        "/CN=t",
    ]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(request, check=True, capture_output=True)
    sidecar = SidecarProcess("--tls-cert", certificate, "--tls-key", key)
    trusting = ssl.create_default_context(cafile=certificate)
    assert "tpuobs_build_info" in eventually(
        lambda: fetch(f"https://{sidecar.address}/metrics", context=trusting)
    )
    assert (
        "TLS certificate"
        in command("sidecar", "--tls-cert", key, "--dir", tmp_path, status=2).stderr
    )


def test_ended_runs_expire_and_user_series_are_capped(folder):
    for number in range(200):
        write(folder, card(opened=time.time() - 401, run=f"old-{number}"), {"loss": {0: 1}})
    write(folder, card(opened=time.time() - 110, run="recent"), {"loss": {0: 1}})
    script("""
        for rank in (0, 1):
            with tpuobs.run(id="wide", rank=rank) as run:
                run.log({f"m{n}": n for n in range(5000)} | {"loss": rank})
    """)
    page = SidecarProcess().page_where(lambda page: page.matching("run_value", run="wide"))
    assert page.by("run_status", "run", status="finished").keys() == {"recent", "wide"}
    assert len(page.matching("run_value", run="wide")) == prometheus_runs.USER_SERIES_PER_RUN + 1
    assert page.value("dropped_total", reason="prometheus_series_cap") == 2 * 4000
    assert page.by("run_loss", "rank", run="wide") == {"0": 0, "1": 1}
    assert not [sample for sample in page.samples if "step" in sample.labels]
