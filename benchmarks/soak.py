"""Twenty minutes with the sidecar and every destination: memory, threads and descriptors."""

import os
import statistics
import sys
import time
from subprocess import DEVNULL

import psutil
from common import FOLDER, NAMES, report

import tpuobs
from standins import device
from standins.cloud_logging import CloudLogging
from standins.gcs import Gcs
from standins.otlp import Otlp
from standins.runtime import Runtime
from support.processes import SidecarProcess, start

MINUTES = 20
EXPORTS = "prometheus,cloud-logging,otlp,tensorboard,stdout"


def train():
    state = device.warmed_up()
    with tpuobs.run(id="soak", dir=sys.argv[1], tokens_per_step=1) as run:
        for step in run.batches(range(10**9)):
            with run.step(step):
                state, loss = device.step(state, 0.05, 1 / (step + 1))
                run.log(dict.fromkeys(NAMES, step / 7) | {"loss": loss})
            if step % 100 == 0:
                run.event("hundred")


def measure(process):
    return process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()


def watch():
    with Runtime(), Gcs() as gcs, CloudLogging() as logs, Otlp() as otlp:
        for service in (gcs, logs, otlp):
            service.faults.chances = {"down": 0.05, "lost": 0.02}
        endpoints = {
            "STORAGE_EMULATOR_HOST": gcs.url,
            "TPUOBS_CLOUD_LOGGING_ENDPOINT": logs.address,
        }
        os.environ.update(endpoints | otlp.variables())
        flags = ("--store", "gs://bucket", "--project", "p", "--export", EXPORTS, "--interval", 5)
        sidecar = SidecarProcess(*flags, stdout=DEVNULL, stderr=DEVNULL)
        trainer = start(sys.executable, __file__, FOLDER, stderr=DEVNULL)
        samples = {"trainer": [], "sidecar": []}
        for _ in range(4 * MINUTES):
            time.sleep(15)
            sidecar.page()
            for name, process in (("trainer", trainer), ("sidecar", sidecar.process)):
                samples[name].append(measure(psutil.Process(process.pid)))
        steps = tpuobs.runs("gs://bucket")[0].last_step
        print(f"{steps:,} steps in the store, and {len(otlp.points('loss')):,} losses over OTLP.")
    for name, rows in samples.items():
        # The second quarter against the last: by then a whole segment has been held and sealed.
        early, late = (
            [*map(statistics.median, zip(*rows[q * MINUTES :][:MINUTES], strict=True))]
            for q in (1, 3)
        )
        units = ("MB", "threads", "descriptors")
        measured = ", ".join(
            f"{a:.0f} to {b:.0f} {unit}" for a, b, unit in zip(early, late, units, strict=True)
        )
        flat = late[0] < 1.03 * early[0] and late[1] <= early[1] + 1 and late[2] <= early[2] + 1
        report(f"The {name}", measured, "flat", flat)


train() if sys.argv[1:] else watch()
