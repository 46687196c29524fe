"""Opens each library. Every function returns how to log a step, and how to close.

Run as `peer_loggers.py NAME FOLDER`, it times the import and the opening in a bare interpreter.
"""

import os
import sys
import time

NAMES = ("loss", "accuracy", "learning_rate", "gradient_norm", "weight_norm", "update_norm")


def empty(folder):
    return (lambda values, step: None), (lambda: None)


def ours(folder):
    import tpuobs

    run = tpuobs.run("bench", dir=folder, sidecar=True)
    return run.log, run.finish


def gauges(folder):
    from prometheus_client import Gauge

    made = {name: Gauge(name, name) for name in NAMES}

    def log(values, step):
        for name, value in values.items():
            made[name].set(value)

    return log, lambda: None


def wandb(folder):
    import wandb

    run = wandb.init(project="bench", dir=folder, mode="offline")
    return (lambda values, step: run.log(values, step=step)), run.finish


def mlflow(folder):
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    mlflow.start_run()
    return (
        lambda values, step: mlflow.log_metrics(values, step, synchronous=False)
    ), mlflow.end_run


def trackio(folder):
    os.environ["TRACKIO_DIR"] = folder
    import trackio

    trackio.init(project="bench")
    return (lambda values, step: trackio.log(values, step=step)), trackio.finish


def tensorboardx(folder):
    from tensorboardX import SummaryWriter

    writer = SummaryWriter(folder)

    def log(values, step):
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return log, writer.close


def mldiagnostics(folder):
    from mldiagnostics_offline import open_run

    metrics = open_run(os.environ["LOGGING_STAND_IN"])

    def log(values, step):
        items = [{"metric_name": name, "value": value} for name, value in values.items()]
        metrics.record_metrics(items, step=step)

    return log, lambda: time.sleep(2)  # it has no way to flush


if __name__ == "__main__":
    began = time.perf_counter()
    _, close = globals()[sys.argv[1]](sys.argv[2])
    print("RESULT", (time.perf_counter() - began) * 1e3, flush=True)
    close()
