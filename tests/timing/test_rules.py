"""Single timing rules, and the fallbacks for when JAX's programs cannot be seen."""

import contextlib
import itertools

import pytest

from support.simulator import MS, Job
from tpuobs.model import series_names, stamps
from tpuobs.recording.loss import Role

STEP, STEPS = 100 * MS, 101


def train(evidence, marks=True, every=1, pending=True, loader=0, after=None, steps=range(STEPS)):
    job = Job(evidence=evidence)
    for step in steps:
        if loader:
            job.work(loader, "data", "data")
        with job.step(step) if marks else contextlib.nullcontext():
            job.dispatch("train_step", STEP)
            if step % every == 0:
                job.log(step, pending)
        if after and step % 10 == 0:
            after(job, step)
    return job.finish()


def evaluate(pending):
    def after(job, step):
        with job.phase("eval"):
            job.dispatch("score", 10 * STEP, "eval")
            job.log(step, pending, Role.EVAL)

    return after


FALLBACKS = {
    "asynchronous": {},
    "harmless loader": {"loader": 50 * MS},
    "slow loader": {"loader": 250 * MS},
    "eval read by float": {"after": evaluate(False)},
    "eval that logs arrays": {"after": evaluate(True)},
    "every tenth": {"every": 10},
    "every tenth, slow loader": {"every": 10, "loader": 250 * MS},
    "every tenth, with evals": {"every": 10, "after": evaluate(True)},
    "floats": {"pending": False, "loader": 50 * MS},
    "floats, with evals": {"pending": False, "after": evaluate(False)},
}


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("shape", FALLBACKS)
def test_with_no_programs_logged_values_give_the_step_time_and_the_ledger(shape, marks):
    job = train("logs", marks, **FALLBACKS[shape])
    truth, total = job.truth(), job.now / stamps.SECOND
    step_time = (truth["productive"] + truth["data"]) / STEPS
    assert job.figures["perf/step_time"] == pytest.approx(step_time, rel=0.02)
    for category in ("productive", "data", "eval"):
        assert job.seconds[category] == pytest.approx(truth[category], abs=0.02 * total)
    expected = "arrays" if FALLBACKS[shape].get("pending", True) else "host"
    assert {row.evidence for row in job.rows if "perf/step_time" in row.values} == {expected}


@pytest.mark.parametrize("evidence", ["programs", "logs"])
@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([*range(50), *range(9000, 9050)], "leap in step numbers"),
        ([0, *range(5000, 5099)], "leap in step numbers"),
        ([*range(50), *range(20, 70)], "rollback"),
    ],
)
def test_a_jump_in_step_numbers_gives_a_reason_and_no_false_time(evidence, marks, steps, reason):
    job = train(evidence, marks, steps=steps)
    assert job.untimed == ["first step", reason]
    assert job.step_times == pytest.approx([0.1] * len(job.step_times), abs=0.002)
    assert sum(row.values["perf/steps"] for row in job.rows) == 100


def test_one_loss_for_an_earlier_step_is_no_rollback():
    job = train("programs", marks=False, after=lambda job, step: job.log(max(2, step - 5)))
    assert "rollback" not in job.untimed


def test_a_step_that_ran_under_a_save_gets_no_step_time_rather_than_a_tiny_one():
    job = Job(evidence="logs")
    for step in range(STEPS):
        with job.step(step):
            job.dispatch("train_step", STEP)
            if step % 10 == 5:
                job.work(11 * STEP, "checkpoint", "checkpoint")
            job.log(step, pending=False)
    job.finish()
    assert job.untimed.count("hidden by a phase") == 10
    assert min(job.step_times) == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("marks", [True, False])
def test_a_loss_that_is_logged_one_step_late(marks):
    job, before = Job(), None
    for step in range(STEPS):
        with job.step(step) if marks else contextlib.nullcontext():
            job.dispatch("train_step", STEP)
        if before:
            job.log(step - 1, pending=False, ready_at=before)
        before = job.device_free
    job.log(STEPS - 1, pending=False)
    job.finish()
    assert job.step_times == pytest.approx([0.1] * len(job.step_times), abs=0.002)
    assert job.seconds["productive"] == pytest.approx(STEPS * 0.1, abs=0.01)


def test_each_batch_of_a_step_may_be_marked_and_logged():
    job = Job()
    for step in range(20):
        for _ in range(4):
            job.work(60 * MS, "data", "data")
            with job.step(step):
                job.dispatch("gradients", STEP // 4)
                job.log(step)
    job.finish()
    assert job.figures["perf/step_time"] == pytest.approx(0.24, rel=0.01)
    assert job.figures["perf/data_wait"] == pytest.approx(0.24)
    assert job.seconds["productive"] == pytest.approx(2.0, rel=0.02)


def test_with_no_marks_and_no_logs_the_main_programs_calls_are_counted():
    job = Job()
    for step in range(1000):
        job.dispatch("shuffle", MS)
        job.dispatch("train_step", STEP)
        if step % 100 == 99:
            job.dispatch("eval_step", 10 * STEP, "eval")
    job.finish()
    assert job.timeline.steps.completed[:2] == (999, "program count")
    assert job.figures["perf/step_time"] == pytest.approx(0.101, rel=0.01)
    assert job.seconds["eval"] == pytest.approx(10, rel=0.01)


def test_start_up_that_repeats_a_program_is_not_counted_as_steps():
    job = Job()
    for _ in range(32):
        job.dispatch("initialise_layer", STEP, "startup")
    job.work(100 * stamps.SECOND, "compile", "compile")
    for step in range(10):
        with job.step(step):
            job.dispatch("train_step", STEP)
    assert job.finish().seconds["productive"] == pytest.approx(1.0, abs=0.01)


def test_an_occasional_program_between_steps_has_its_own_time():
    job = train("programs", after=lambda job, step: job.dispatch("sample_text", 10 * STEP))
    assert job.seconds["other programs"] == pytest.approx(11, abs=0.02)
    assert job.figures["perf/step_time"] == pytest.approx(0.1, rel=0.01)


def tokens_a_step(amounts):
    job = Job()
    for step, amount in enumerate(amounts):
        with job.step(step):
            job.dispatch("train_step", STEP)
            job.log(step, tokens=amount)
    rows = [row.values for row in job.finish().rows if "perf/tokens_per_second" in row.values]
    return [round(row["perf/tokens_per_second"] * row["perf/step_time"]) for row in rows]


def test_a_running_total_of_tokens_is_not_taken_for_a_steps_amount():
    assert tokens_a_step([500] * 20) == [500] * 19
    assert tokens_a_step([500, 400, 600, 700]) == [400, 600, 700]
    assert tokens_a_step(range(500, 10_001, 500)) == [500] * 12
    assert tokens_a_step([*range(500, 10_001, 500)] * 2) == [500] * 31  # it starts again each epoch
    # Either a ramp of the batch size or a total from an earlier attempt, until it levels off.
    assert tokens_a_step([*range(9000, 10_000, 50), *[9950] * 9]) == [9950, 9950]
    assert set(tokens_a_step([*range(500, 3001, 500)] * 4)) == {500}
    assert set(tokens_a_step([500, 1000, 1000, *range(1500, 9000, 500)])) == {500}


@pytest.mark.parametrize(
    "best_first",
    [
        ["loss", "train/loss", "train/z_loss", "eval/loss"],
        ["losses/total_loss", "losses/policy_loss"],
        ["learning/loss", "learning/moe_lb_loss", "eval/avg_loss"],
        ["Loss/train", "val_loss"],
    ],
)
def test_the_order_in_which_names_are_taken_for_the_loss(best_first):
    ranks = [series_names.loss_rank(name) for name in best_first]
    assert ranks == sorted(set(ranks))
    assert [series_names.loss_rank(name) for name in ("loss_scale", "gloss", "lossless")] == [
        None
    ] * 3


def test_an_update_at_every_fourth_step_of_an_unmarked_loop_is_training():
    def update(job, step):
        if step % 4 == 3:
            job.dispatch("apply", STEP)

    job = Job()
    for step in range(STEPS):
        job.dispatch("gradients", STEP)
        update(job, step)
        job.log(step)
    assert job.finish().seconds["productive"] == pytest.approx(12.6, abs=0.11)  # but for the first


def test_an_unnamed_eval_at_each_of_a_loops_rare_logs_is_not_training():
    def score(job, step):
        for _ in range(20):
            job.dispatch("program 2", STEP)

    job = train("programs", marks=False, every=10, after=score)
    assert job.figures["perf/step_time"] == pytest.approx(0.1, rel=0.01)


def test_a_rollback_by_one_rare_log_is_seen():
    job = train("programs", marks=False, every=5, steps=[*range(21), *range(11, 41)])
    assert job.untimed == ["first step", "rollback"]
    assert job.figures["perf/step_time"] == pytest.approx(0.1, rel=0.01)


def test_epochs_that_end_between_two_logs_repeat_no_step():
    job = train("programs", marks=False, every=10, steps=[*range(1, 26)] * 3)
    stepped = [row for row in job.rows if row.values["perf/steps"]]
    for before, row in itertools.pairwise(stepped):
        assert row.step - row.values["perf/steps"] == before.step
    assert job.figures["perf/step_time"] == pytest.approx(0.1, rel=0.01)


def test_losses_that_another_thread_logs_as_they_become_ready():
    job, ends = Job(), []
    for step in range(STEPS + 32):
        if step < STEPS:
            job.dispatch("train_step", STEP)
            ends.append(job.device_free)
        if step >= 32:
            job.log(step - 32, pending=False, ready_at=ends[step - 32])
    assert job.finish().seconds["productive"] == pytest.approx(STEPS * 0.1, abs=0.01)
    assert job.figures["perf/step_time"] == pytest.approx(0.1, rel=0.01)
