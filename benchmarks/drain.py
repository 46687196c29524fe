"""How fast `tpuobs sync` sends a backlog of a million values to each stand-in."""

import contextlib
import subprocess
import time

import psutil
from common import SCRATCH, report
from long_run import record

import tpuobs
from standins.cloud_logging import CloudLogging
from standins.gcs import Gcs
from standins.otlp import Otlp
from support.processes import finish, start_command

STEPS = 167_000


def drain(name, flags, env=None):
    began, peak = time.perf_counter(), 0
    sync = start_command("sync", *flags, env=env, stdout=subprocess.DEVNULL)
    while sync.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, psutil.Process(sync.pid).memory_info().rss)
        time.sleep(0.05)
    rate = 6 * STEPS / (time.perf_counter() - began)
    finish(sync)
    report(name, f"{rate:,.0f} values a second, in {peak / 1e6:.0f} MB", "100,000", rate >= 1e5)


with tpuobs.run("backlog", id="backlog") as run:
    list(record(run, STEPS))

drain("A folder", ["--store", SCRATCH / "store"])
with Gcs() as gcs:
    drain("GCS", ["--store", "gs://bucket"], {"STORAGE_EMULATOR_HOST": gcs.url})
with CloudLogging(checks_entries=False) as service:
    endpoint = {"TPUOBS_CLOUD_LOGGING_ENDPOINT": service.address}
    drain("Cloud Logging", ["--export", "cloud-logging", "--project", "p"], endpoint)
    assert sum(len(request.entries) for request in service.requests) >= STEPS
for protocol in ("grpc", "http/protobuf"):
    (SCRATCH / "runs/backlog/.local/sent").rename(SCRATCH / f"sent-before-{protocol[:4]}")
    with Otlp() as receiver:
        drain(f"OTLP over {protocol}", ["--export", "otlp"], receiver.variables(protocol))
        assert len(receiver.points("loss")) == STEPS
drain("TensorBoard", ["--export", "tensorboard"])
drain("stdout", ["--export", "stdout"])
