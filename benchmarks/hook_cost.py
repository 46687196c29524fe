"""What watching JAX's programs costs a call that does not matter, and a host-bound loop."""

import statistics
import time

from common import report, timed  # first, since JAX reads its variables on import

# isort: split
import jax
import jax.numpy as jnp

import tpuobs
from standins import device

CALLS, STEPS, ROUNDS = 5000, 500, 15

one = jnp.ones(())
tiny = jax.jit(lambda x: x + 1)


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def calls(function):
    for _ in range(CALLS):
        function(one)


def host_bound(host_work):
    """The host takes 2 ms a step, and the device a quarter of that."""
    state = device.initial_state()
    for step in tpuobs.batches(range(STEPS)) if tpuobs.current_run() else range(STEPS):
        host_work(0.002)
        if run := tpuobs.current_run():
            with run.step(step):
                state, loss = device.step(state, 0.0005, 1.0)
                run.log({"loss": loss})
        else:
            state, loss = device.step(state, 0.0005, 1.0)
    state.block_until_ready()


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
for name, work in {"holds the GIL": spin, "releases the GIL": time.sleep}.items():
    slower = statistics.median(b / a - 1 for a, b in pairs(lambda w=work: host_bound(w)))
    report(f"2 ms steps whose host work {name}", f"{slower:+.1%}", "under 5% slower", slower < 0.05)
