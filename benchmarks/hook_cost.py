"""What watching JAX's programs costs a call that does not matter, and a host-bound loop."""

import functools
import statistics
import time

from common import report, timed  # first, since JAX reads its variables on import

# isort: split
import jax
import jax.numpy as jnp

import tpuobs
from standins import device

CALLS, STEPS, ROUNDS = 5000, 500, 11

one = jnp.ones(())
tiny = jax.jit(lambda x: x + 1)


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def calls(function):
    for _ in range(CALLS):
        function(one)


def host_bound(host_work, records):
    """The host takes 2 ms a step, and the device a quarter of that."""
    state, run = device.initial_state(), records and tpuobs.current_run()
    for step in run.batches(range(STEPS)) if run else range(STEPS):
        host_work(0.002)
        if run:
            with run.step(step):
                state, loss = device.step(state, 0.0005, 1.0)
                run.log({"loss": loss})
        else:
            state, loss = device.step(state, 0.0005, 1.0)
    state.block_until_ready()
    if run := tpuobs.current_run():
        run.flush()  # so that work which was only put off counts too


def pairs(loop):
    """Seconds with no run and with one, in turn, so that a noisy moment falls on both alike."""
    loop()
    for _ in range(ROUNDS):
        bare, _ = timed(loop)
        with tpuobs.run("cost"):
            time.sleep(0.1)
            watched, _ = timed(loop)
        yield bare, watched


for name, function in {"An eager operation": jnp.sin, "A tiny jitted function": tiny}.items():
    added = statistics.median((b - a) / CALLS * 1e6 for a, b in pairs(lambda f=function: calls(f)))
    report(name, f"{added:+.2f} us a call", "3 us", added < 3)
for how, records in {"only a run open": False, "marks and a pending loss": True}.items():
    for name, work in {"holds": spin, "releases": time.sleep}.items():
        loop = functools.partial(host_bound, work, records)
        slower = statistics.median(watched / bare - 1 for bare, watched in pairs(loop))
        what = f"2 ms steps whose host work {name} the GIL, with {how}"
        report(what, f"{slower:+.1%}", "under 5% slower", slower < 0.05)
