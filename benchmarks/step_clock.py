"""How well step times are recovered, for each shape of loop, on the emulated device.

The truth is the device's own record of when each step ended. It is a little more than the
planted sleep, since the device also runs a small program.
"""

import contextlib
import time

import numpy as np
from common import report

import tpuobs
from standins import device

STEPS = 101
DEFAULT = {"marks": True, "loader": None, "eval": None, "every": 1, "log": "array"}
SHAPES = {
    "asynchronous": {},
    "asynchronous, no marks": {"marks": False},
    "host eval": {"eval": "host"},
    "eval read by float": {"eval": "float"},
    "eval that logs pending arrays": {"eval": "pending"},
    "slow loader outside run.step": {"loader": "outside"},
    "slow loader inside run.step": {"loader": "inside"},
    "every tenth step": {"every": 10},
    "every tenth step, slow loader": {"every": 10, "loader": "outside"},
    "a rate each step, arrays every tenth": {"every": 10, "log": "array and rate"},
    "float(loss) inside the block": {"log": "float"},
    "float(loss) after the block": {"log": "float after"},
    "float(loss) with batches alone": {"log": "float", "marks": False, "loader": "outside"},
}


def loader(seconds):
    for step in range(STEPS):
        time.sleep(seconds)
        yield step


def evaluate(run, state, how, seconds):
    with run.phase("eval"):
        if how == "host":
            state.block_until_ready()
            time.sleep(seconds)
            return state
        state, score = device.step(state, seconds, 0.0)
        run.log({"score": float(score) if how == "float" else score})
    return state


def train(shape, seconds):
    """Returns the run's id, and the true time of each step after the first."""
    state, programs, host_evals = device.warmed_up(), [], {}
    device.take_ends()
    with tpuobs.run("clock", close_timeout=60) as run:
        slow = run.batches(loader(1.5 * seconds))
        for step in slow if shape["loader"] == "outside" else range(STEPS):
            with run.step(step) if shape["marks"] else contextlib.nullcontext():
                if shape["loader"] == "inside":
                    next(slow)
                state, loss = device.step(state, seconds, 0.0)
                programs.append(step)
                if shape["log"] == "array and rate":
                    run.log({"rate": 0.1}, step)
                if step % shape["every"] == 0 and shape["log"] != "float after":
                    run.log({"loss": float(loss) if shape["log"] == "float" else loss}, step)
            if shape["log"] == "float after":
                run.log({"loss": float(loss)})
            if shape["eval"] and step % 10 == 5:
                state = evaluate(run, state, shape["eval"], 5 * seconds)
                if shape["eval"] == "host":
                    host_evals[step + 1] = time.monotonic()
                else:
                    programs.append(None)
    ends = device.take_ends()
    spans = zip(programs[1:], ends[:-1], ends[1:], strict=True)
    return run.id, [end - host_evals.get(step, start) for step, start, end in spans if step]


for planted in (0.02, 0.1):
    for name, options in SHAPES.items():
        run_id, truth = train(DEFAULT | options, planted)
        series = tpuobs.load(run_id).series("perf/step_time")
        found = np.repeat(series.values, np.diff(series.steps, prepend=0))
        median, total = np.median(found) / np.median(truth) - 1, found.sum() / sum(truth) - 1
        measured = f"median {median:+.2%} of {np.median(truth) * 1e3:.2f} ms, sum {total:+.2%}"
        met = abs(median) <= 0.03 and abs(total) <= 0.01
        report(f"{planted * 1e3:.0f} ms, {name}", measured, "3% and 1%", met)
