"""The CPU that this process has used, with its threads, its children and a run's sidecar."""

import os
import sys
import time

import psutil


def cpu_seconds(folder):
    """Exact where Linux offers it: the usual counters tick only every 10 ms."""
    own = psutil.Process()
    detached = [
        p
        for p in psutil.process_iter(["cmdline"])
        if "tpuobs.sidecar" in (p.info["cmdline"] or ()) and str(folder) in p.info["cmdline"]
    ]
    total = time.process_time() + sum(os.times()[2:4])
    for process in {*own.children(recursive=True), *detached}:
        total += (
            time.clock_gettime((~process.pid << 3) | 2)
            if sys.platform == "linux"
            else sum(process.cpu_times()[:2])
        )
    return total


def spent(folder, action):
    """The action's result, and its CPU less what looking at the CPU costs."""
    first, second = cpu_seconds(folder), cpu_seconds(folder)
    result = action()
    return result, cpu_seconds(folder) - second - (second - first)
