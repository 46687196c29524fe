"""One library logging six floats a step, in a process of its own. `peers.py` runs this.

It prints one line of JSON. CPU is that of every thread and child process.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import psutil

NAMES = ("loss", "accuracy", "learning_rate", "gradient_norm", "weight_norm", "update_norm")
PACED_STEPS, TIGHT_STEPS, IDLE_SECONDS = 1000, 300, 5
FOLDER = Path(sys.argv[2])


def empty():
    return (lambda values, step: None), (lambda: None)


def ours():
    import tpuobs

    run = tpuobs.run("bench", dir=FOLDER, sidecar=True)
    return run.log, run.finish


def gauges():
    from prometheus_client import Gauge

    made = {name: Gauge(name, name) for name in NAMES}

    def log(values, step):
        for name, value in values.items():
            made[name].set(value)

    return log, lambda: None


def wandb():
    import wandb

    run = wandb.init(project="bench", dir=FOLDER, mode="offline")
    return (lambda values, step: run.log(values, step=step)), run.finish


def mlflow():
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{FOLDER}/mlflow.db")
    mlflow.start_run()
    return (
        lambda values, step: mlflow.log_metrics(values, step, synchronous=False)
    ), mlflow.end_run


def trackio():
    os.environ["TRACKIO_DIR"] = str(FOLDER)
    import trackio

    trackio.init(project="bench")
    return (lambda values, step: trackio.log(values, step=step)), trackio.finish


def tensorboardx():
    from tensorboardX import SummaryWriter

    writer = SummaryWriter(str(FOLDER))

    def log(values, step):
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return log, writer.close


def mldiagnostics():
    from mldiagnostics_offline import open_run

    metrics = open_run(os.environ["LOGGING_STAND_IN"])

    def log(values, step):
        items = [{"metric_name": name, "value": value} for name, value in values.items()]
        metrics.record_metrics(items, step=step)

    return log, lambda: time.sleep(2)  # it has no way to flush


def cpu_seconds():
    """Exact where Linux offers it: the usual counters tick only every 10 ms."""
    own = psutil.Process()
    detached = [
        p
        for p in psutil.process_iter(["cmdline"])
        if "tpuobs.sidecar" in (p.info["cmdline"] or ()) and str(FOLDER) in p.info["cmdline"]
    ]
    total = time.process_time() + sum(os.times()[2:4])
    for process in {*own.children(recursive=True), *detached}:
        total += (
            time.clock_gettime((~process.pid << 3) | 2)
            if sys.platform == "linux"
            else sum(process.cpu_times()[:2])
        )
    return total


def loop(log, steps, period):
    times, due = [], time.perf_counter()
    for step in steps:
        values = {name: (step + n) / 7 for n, name in enumerate(NAMES)}
        began = time.perf_counter()
        log(values, step)
        times.append(time.perf_counter() - began)
        if period:
            time.sleep(max(0, (due := due + period) - time.perf_counter()))
    return statistics.median(times) * 1e6


def spent(action):
    """The action's result, and its CPU less what looking at the CPU costs."""
    first, second = cpu_seconds(), cpu_seconds()
    result = action()
    return result, cpu_seconds() - second - (second - first)


before, began = cpu_seconds(), time.perf_counter()
log, close = globals()[sys.argv[1]]()
found = {"open_ms": (time.perf_counter() - began) * 1e3}
loop(log, range(20), 0.01)
time.sleep(4)
found["startup_cpu"] = cpu_seconds() - before
found["children_cpu"] = cpu_seconds() - time.process_time()
found["idle_share"] = spent(lambda: time.sleep(IDLE_SECONDS))[1] / IDLE_SECONDS
found["paced_us"], cpu = spent(lambda: loop(log, range(20, 20 + PACED_STEPS), 0.01))
found["cpu_us"] = cpu / PACED_STEPS * 1e6
found["tight_us"] = loop(log, range(2000, 2000 + TIGHT_STEPS), 0)
close()
written = sum(file.stat().st_size for file in FOLDER.rglob("*") if file.is_file())
found["bytes"] = written / (6 * (20 + PACED_STEPS + TIGHT_STEPS))
print("RESULT", json.dumps(found), flush=True)
