"""Gives each benchmark a private folder, no network look-ups, and the tests' stand-ins."""

import atexit
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import offline, processes

offline.go_offline()
SCRATCH = Path(tempfile.mkdtemp(prefix="tpuobs-bench-"))
FOLDER = SCRATCH / "runs"
os.environ |= {
    "TPUOBS_DIR": str(FOLDER),
    "TPUOBS_SIDECAR": "0",
    "TPU_LOG_DIR": str(SCRATCH / "tpu_logs"),
    "XDG_CACHE_HOME": str(SCRATCH / "cache"),
}
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
atexit.register(processes.end_all, SCRATCH)

NAMES = ("loss", "accuracy", "learning_rate", "gradient_norm", "weight_norm", "update_norm")


def report(what, measured, target, met):
    print(f"{'met   ' if met else 'MISSED'}  {what}: {measured} (target: {target})", flush=True)


def timed(action):
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


def cpu_seconds(process):
    """Of a psutil process and all its children, living or not."""
    times = process.cpu_times()
    ended = times.user + times.system + times.children_user + times.children_system
    return ended + sum(map(cpu_seconds, process.children()))
