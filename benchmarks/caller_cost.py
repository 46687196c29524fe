"""What `log` and the marks cost the training thread, beside six prometheus-client gauges."""

import statistics
import time

from common import NAMES, report
from prometheus_client import CollectorRegistry, Gauge

import tpuobs

CALLS, ROUNDS = 2000, 60


def microseconds(loop):
    began = time.perf_counter()
    loop()
    return (time.perf_counter() - began) / CALLS * 1e6


values = dict.fromkeys(NAMES, 0.5)
gauges = {name: Gauge(name, name, registry=CollectorRegistry()) for name in NAMES}
steps = iter(range(10**9))


def set_gauges():
    for _ in range(CALLS):
        for name, value in values.items():
            gauges[name].set(value)


def log():
    for _ in range(CALLS):
        run.log(values, next(steps))


def marks():
    for _ in marked.batches(range(CALLS)):
        with marked.step(next(steps)):
            pass


with tpuobs.run("log") as run, tpuobs.run("marks") as marked:
    rounds = []
    for _ in range(ROUNDS):  # in turn, so that a noisy moment falls on all alike
        rounds.append([microseconds(set_gauges), microseconds(log)])
        run.flush()
        rounds[-1].append(microseconds(marks))
        marked.flush()
peer, ours, marking = map(statistics.median, zip(*rounds, strict=True))
measured = f"{ours:.2f} us, {ours / peer:.2f} of six gauges' {peer:.2f} us"
report("log of six floats", measured, "no more than the gauges", ours <= peer)
report("run.step and run.batches", f"{marking:.2f} us a step", "2 us", marking < 2)
