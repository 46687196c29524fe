"""Step time and goodput for styles of loop that other people write, on the emulated device.

The truth is the device's own record of when each program ended, and a stopwatch round the loop.
"""

import contextlib
import ctypes
import time

from common import report  # first, since JAX reads its variables on import

# isort: split
import jax
import numpy as np

import tpuobs
from standins import device

SECONDS = 0.1


class Loop:
    """Dispatches programs, and keeps what is needed to know the truth."""

    def __init__(self, run):
        self.run, self.state = run, device.warmed_up()
        self.training = self.interruptions = 0.0
        self.steps = 0

    def train(self, seconds=SECONDS, steps=1):
        self.state, loss = device.step(self.state, seconds, 1.0)
        self.training += seconds + OVERHEAD
        self.steps += steps
        return loss

    def evaluate(self, seconds):
        self.state, score = eval_step(self.state, seconds)
        self.interruptions += seconds
        return score


@jax.jit
def eval_step(state, seconds):
    return device.step(state, seconds)


@jax.jit
def ten(loss):
    return loss + np.arange(10.0)


def readme_loop_with_slow_steps(loop, run):
    for step, _ in enumerate(run.batches(range(30))):
        with run.step(step):
            run.log({"loss": loop.train(0.6)})


def scan_with_a_stride(loop, run):
    for step in range(0, 400, 10):
        with run.step(step):
            run.log({"loss": loop.train(steps=10)})


def scan_stacked(loop, run):
    for step in range(0, 400, 10):
        run.log({"loss": ten(loop.train(steps=10))}, step, stacked=True)


def scan_logged_one_by_one(loop, run):
    for step in range(0, 400, 10):
        loss = float(loop.train(steps=10))
        for inner in range(10):
            run.log({"loss": loss}, step + inner)


def every_50(marks, convert):
    def style(loop, run):
        for step in range(250):
            with run.step(step) if marks else contextlib.nullcontext():
                loss = loop.train(0.02)
            if step % 50 == 49:
                run.log({"loss": convert(loss)}, step)
                float(loss)

    return style


def epochs(loop, run):
    for epoch in range(4):
        for step in range(30):
            run.log({"loss": loop.train(0.04)}, step)
        run.log({"val_accuracy": 0.5}, epoch)


def rl(inside, convert):
    def style(loop, run):
        for step in range(25):
            if not inside:
                with run.phase("rollout", productive=True):
                    run.log({"reward": convert(loop.train(0.15, steps=0))}, step)
            with run.step(step):
                if inside:
                    with run.phase("rollout"):
                        run.log({"reward": convert(loop.train(0.15, steps=0))})
                with run.phase("update"):
                    run.log({"loss": loop.train(0.05)})

    return style


def annotated_with_unmarked_evals(loop, run):
    run.log({"eval/loss": float(loop.evaluate(0.5))}, 0)
    for step in range(60):
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            loss = loop.train()
        run.log({"train/loss": loss}, step)
        if step % 20 == 10:
            for batch in range(5):
                run.log({"eval/loss": float(loop.evaluate(0.1))}, batch)


def pause_that_holds_the_gil(loop, run):
    for step in range(40):
        with run.step(step):
            loss = loop.train(0.2)
            run.log({"loss": loss})
        float(loss)
        if step % 4 == 1:
            ctypes.PyDLL(None).usleep(300_000)


def loader_that_stalls(loop, run):
    loader = (time.sleep(0.5 * (step % 10 == 5)) for step in range(101))
    for step, _ in enumerate(run.batches(loader)):
        with run.step(step):
            run.log({"loss": float(loop.train(0.05))})


def floats_with_no_marks_and_a_slow_loader(loop, run):
    for step in range(60):
        time.sleep(0.05)
        run.log({"loss": float(loop.train())}, step)


def accumulation(loop, run):
    batches = run.batches(time.sleep(0.04) for _ in range(160))
    for step in range(40):
        with run.step(step):
            for _ in range(4):
                next(batches)
                loss = loop.train(0.025, steps=0.25)
            run.log({"loss": loss})


def as_is(array):
    return array


STYLES = {
    style.__name__.replace("_", " "): style
    for style in (
        *(readme_loop_with_slow_steps, scan_with_a_stride, scan_stacked, scan_logged_one_by_one),
        *(epochs, annotated_with_unmarked_evals, pause_that_holds_the_gil, loader_that_stalls),
        *(floats_with_no_marks_and_a_slow_loader, accumulation),
    )
} | {
    "a float every 50 steps": every_50(True, float),
    "an array every 50 steps": every_50(True, as_is),
    "an array every 50 steps, no marks": every_50(False, as_is),
    "RL, waiting for the reward": rl(True, float),
    "RL, asynchronous": rl(True, as_is),
    "RL, rollout outside the step": rl(False, float),
}


def overhead():
    """What the device takes beyond its planted sleep."""
    state = device.warmed_up()
    device.take_ends()
    for _ in range(30):
        state, _ = device.step(state, 0.02, 1.0)
    state.block_until_ready()
    return float(np.median(np.diff(device.take_ends()))) - 0.02


OVERHEAD = overhead()
for _ in range(2):
    jax.block_until_ready(
        [eval_step(device.warmed_up(), 0.0), ten(device.step(device.warmed_up(), 0.0, 1.0)[1])]
    )
tpuobs.run("start-up").finish()  # the first run of a process counts its imports too
for name, style in STYLES.items():
    with tpuobs.run("style") as run:
        loop, began = Loop(run), time.monotonic()
        style(loop, run)
    wall = max(device.take_ends()) - began
    step_time, goodput = (wall - loop.interruptions) / loop.steps, loop.training / wall
    diagnosis = tpuobs.load(run.id).diagnose()
    error, points = tpuobs.runs()[0].step_time / step_time - 1, 100 * (diagnosis.goodput - goodput)
    measured = f"step time {error:+.2%}, goodput {points:+.1f} points of {goodput:.0%}"
    measured += "".join(f", {finding.kind}" for finding in diagnosis.findings)
    report(name, measured, "3% and 2 points", abs(error) <= 0.03 and abs(points) <= 2)
