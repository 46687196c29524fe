"""Loops drawn at random, whose ledgers are checked against the simulator's truth."""

import contextlib
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuobs
from support.simulator import MS, Job
from tpuobs.journal import stamps as stored
from tpuobs.reading.replay import replay
from tpuobs.recording.loss import Role

TURNS, EPOCH = 120, 40
ROLLBACK_FROM, ROLLBACK_TO = 90, 60


@dataclass
class Shape:
    seed: int
    lead: int
    length: int  # of a turn's device work, in milliseconds
    marks: bool
    log_every: int
    pending: bool
    accumulation: int
    scan: int
    loader: float  # as a share of the device's time
    marks_loader: bool
    evals: str | None
    eval_first: bool
    rollout: str | None
    stalls: str | None
    saves: bool
    returns: str | None


shapes = st.builds(
    Shape,
    seed=st.integers(0, 1000),
    lead=st.integers(1, 32),
    length=st.integers(40, 3000),
    marks=st.booleans(),
    log_every=st.sampled_from([1, 1, 2, 10]),
    pending=st.booleans(),
    accumulation=st.sampled_from([1, 1, 4]),
    scan=st.sampled_from([1, 1, 10]),
    loader=st.sampled_from([0, 0.3, 1.5]),
    marks_loader=st.booleans(),
    evals=st.sampled_from([None, "phase", "unmarked"]),
    eval_first=st.booleans(),
    rollout=st.sampled_from([None, None, "inside", "outside"]),
    stalls=st.sampled_from([None, "sleep", "GIL"]),
    saves=st.booleans(),
    returns=st.sampled_from([None, "epochs", "rollback"]),
)


def evaluate(job, shape, step):
    with job.phase("eval") if shape.evals == "phase" else contextlib.nullcontext():
        for _ in range(5):
            job.dispatch(
                "score" if shape.evals == "phase" else "eval_step", shape.length * MS, "eval"
            )
        job.log(step, shape.pending, Role.EVAL)


def turn(job, shape, number):
    def vary(share):
        return int(share * shape.length * MS * job.random.uniform(0.97, 1.03))

    step = number * shape.scan
    if shape.rollout == "outside":
        with job.phase("rollout", productive=True):
            job.dispatch("sample", vary(2))
    with job.step(step) if shape.marks else contextlib.nullcontext():
        if shape.rollout == "inside":
            with job.phase("rollout", productive=None if shape.marks else True):
                job.dispatch("sample", vary(2))
                job.wait()
        for _ in range(shape.accumulation):
            category = "data" if shape.marks_loader else None
            job.work(vary(shape.loader / shape.accumulation), category or "other", category)
            job.dispatch("gradients", vary(1 / shape.accumulation))
        if shape.accumulation > 1:
            job.dispatch("apply", vary(0.1))
        if number % shape.log_every == shape.log_every - 1:
            job.log(step, shape.pending, steps=shape.scan)
    job.turns.append(job.device_free)
    return job.device_free


def simulate(shape):
    """The job, and the stretch of it that was run again."""
    job, ends, redone = Job(shape.lead, seed=shape.seed), {}, (0, 0)
    job.work(5000 * MS, "startup")
    job.dispatch("initialise", 100 * MS, "startup")
    job.wait()
    if shape.eval_first and shape.evals:
        evaluate(job, shape, 0)
    numbers = {
        None: range(TURNS),
        "epochs": [*range(EPOCH)] * (TURNS // EPOCH),
        "rollback": [*range(ROLLBACK_FROM), None, *range(ROLLBACK_TO, TURNS)],
    }[shape.returns]
    for number in numbers:
        if number is None:
            redone = (ends[ROLLBACK_TO - 1], job.device_free)
            with job.phase("restore"):
                job.wait()
                job.work(2000 * MS, "restore")
            continue
        ends[number] = turn(job, shape, number)
        if shape.evals and number % 25 == 24:
            evaluate(job, shape, number * shape.scan)
        if shape.saves and number % 30 == 29:
            with job.phase("checkpoint"):
                job.wait()
                job.work(4 * shape.length * MS, "checkpoint")
            ends[number] = job.now  # the save that a rollback returns to is not run again
        if shape.stalls and number % 10 == 6:
            # What ends under a held GIL is placed by its usual duration, so each program must have
            # been seen to end once. docs/timing.md gives this limit.
            if shape.stalls == "GIL" and number in (6, 26):
                job.wait()
            job.work(5 * shape.length * MS, holds_gil=shape.stalls == "GIL")
    return job.finish(), redone


def shares(seconds):
    """Start-up and unmarked host time are one here: the first unmarked fetch may be either."""
    merged = dict(seconds, other=seconds.get("other", 0) + seconds.get("startup", 0), startup=0)
    return {name: spent / sum(merged.values()) for name, spent in merged.items()}


@settings(max_examples=300)
@given(shapes)
def test_the_ledger_is_within_a_point_of_the_truth(shape):
    job, redone = simulate(shape)
    with tempfile.TemporaryDirectory() as folder:
        job.write(Path(folder))
        diagnosis = tpuobs.load("run", folder).diagnose()
    found, truth = shares(diagnosis.seconds), shares(job.truth(redone))
    assert sum(diagnosis.seconds.values()) == pytest.approx(job.now / 1e6, rel=1e-4)
    for category in {*found, *truth}:
        assert found.get(category, 0) == pytest.approx(truth.get(category, 0), abs=0.01), category
    # Over the turns that were timed, which is all but the first and those round a rollback.
    timed = [
        (before.end, row.end)
        for before, row in itertools.pairwise(job.rows)
        if "perf/step_time" in row.values and row.source != "program count"
    ]
    turns = sum(start + 5 * MS < end <= stop + 5 * MS for start, stop in timed for end in job.turns)
    stepping = sum(job.truth(within=timed)[name] for name in ("productive", "data", "other"))
    assert turns > 0.7 * TURNS
    assert job.figures["perf/step_time"] == pytest.approx(stepping / turns / shape.scan, rel=0.02)


@settings(max_examples=30)
@given(shapes)
def test_stored_stamps_give_the_same_rows(shape):
    job, _ = simulate(shape)
    made = job.stamps
    lines = b"".join(stored.encode(made[start : start + 100]) for start in range(0, len(made), 100))
    assert list(stored.decode(lines)) == made
    replayed = replay(stored.decode(lines))
    assert replayed.totals == job.timeline.rates.totals
    assert sum(map(len, replayed.tables)) == len(job.rows)
