"""The timing rules, on a simulated host and device whose true times are known exactly."""

import pytest

from tpuobs.recording.sequencer import Sequencer
from tpuobs.recording.timeline import Timeline
from tpuobs.recording.values import Pending

STEP, STEPS, THREAD = 0.1, 101, 1


class Loop:
    """The host may run 32 programs ahead of the device, as in JAX."""

    def __init__(self):
        self.now, self.ends, self.intervals = 0.0, [0.0], []
        self.timeline = Timeline(0.0, self.intervals.append)
        self.calls = Sequencer(self.timeline, THREAD)

    def dispatch(self, seconds=STEP):
        self.now = max([self.now, *self.ends[-32:-31]]) + 1e-6
        self.ends.append(max(self.now, self.ends[-1]) + seconds)

    def wait(self):
        self.now = max(self.now, self.ends[-1])

    def work(self, phase, seconds):
        self.calls.span(phase, self.now, self.now + seconds, THREAD)
        self.now += seconds

    def log(self, step, arrays=True, has_loss=False):
        pending = None
        if arrays:
            pending = Pending()
            pending.logged_at, pending.ready_at = self.now, max(self.now, self.ends[-1])
            pending.watched, pending.read = self.ends[-1] > self.now, True
        self.calls.logged(step, self.now, THREAD, pending, has_loss)

    def run(self, marks=True, before=None, inside=None, after=None, body=None, steps=range(STEPS)):
        for step in steps:
            if before:
                before(self, step)
            if marks:
                self.calls.enter_step(step, self.now, THREAD)
            if inside:
                inside(self, step)
            self.dispatch()
            (body or Loop.log)(self, step)
            if marks:
                self.calls.leave_step(step, self.now, THREAD, True)
            if after:
                after(self, step)
        self.wait()
        self.calls.release()
        self.timeline.account_until(self.now)
        return self

    @property
    def step_times(self):
        return [(i.seconds - i.interruptions) / i.steps for i in self.intervals if i.timed]

    def total(self, category):
        if category == "productive":
            return sum(interval.productive for interval in self.intervals)
        return sum(interval.exposed.get(category, 0.0) for interval in self.intervals)


def loader(seconds):
    return lambda loop, step: loop.work("data", seconds)


def every_tenth(action):
    return lambda loop, step: step % 10 == 0 and action(loop, step)


def evaluation(how):
    def evaluate(loop, step):
        loop.calls.enter_phase("eval", loop.now, THREAD)
        loop.dispatch(1.0)
        if how == "float":
            loop.wait()
        if how != "logged after":
            loop.log(step, arrays=how == "pending")
        loop.calls.leave_phase("eval", loop.now, THREAD)
        if how == "logged after":
            loop.log(step)

    return every_tenth(evaluate)


def log_float(loop, step):
    loop.wait()
    loop.log(step, arrays=False, has_loss=True)


def log_ready_array(loop, step):
    loop.wait()
    loop.log(step)


def nothing(loop, step):
    pass


def rate_and_tenth_loss(loop, step):
    loop.log(step, arrays=False)
    every_tenth(Loop.log)(loop, step)


def float_then_save(loop, step):
    log_float(loop, step)
    every_tenth(lambda loop, step: loop.work("checkpoint", 1.0))(loop, step)


TENTH = every_tenth(Loop.log)
# The loop's shape, its true step time, and the seconds that the device was idle for each phase.
SHAPES = {
    "asynchronous": ({}, STEP, {}),
    "no marks": ({"marks": False}, STEP, {}),
    "harmless loader": ({"before": loader(0.05)}, STEP, {"data": 0.05}),
    "slow loader": ({"before": loader(0.25)}, 0.25, {"data": 15.25}),
    "slow loader inside": ({"inside": loader(0.25)}, 0.25, {"data": 15.25}),
    "slow loader, no marks": ({"marks": False, "before": loader(0.25)}, 0.25, {"data": 15.25}),
    "eval read by float": ({"after": evaluation("float")}, STEP, {"eval": 11.0}),
    "eval logs arrays": ({"after": evaluation("pending")}, STEP, {"eval": 11.0}),
    "eval logged after": ({"after": evaluation("logged after")}, STEP, {"eval": 11.0}),
    "eval, no marks": ({"marks": False, "after": evaluation("pending")}, STEP, {"eval": 11.0}),
    "hidden host eval": (
        {"after": lambda loop, step: step % 10 == 9 and loop.work("eval", 0.5)},
        STEP,
        {"eval": 0.0},
    ),
    "tenth": ({"body": TENTH}, STEP, {}),
    "tenth, no marks": ({"marks": False, "body": TENTH}, STEP, {}),
    "tenth, eval": ({"body": TENTH, "after": evaluation("pending")}, STEP, {"eval": 11.0}),
    "tenth, eval, no marks": (
        {"marks": False, "body": TENTH, "after": evaluation("pending")},
        STEP,
        {"eval": 11.0},
    ),
    "tenth, slow loader": ({"body": TENTH, "before": loader(0.25)}, 0.25, {"data": 15.25}),
    "tenth, batches alone": (
        {"marks": False, "body": TENTH, "before": loader(0.25)},
        0.25,
        {"data": 15.25},
    ),
    "rate each step": ({"body": rate_and_tenth_loss}, STEP, {}),
    "float inside": ({"body": log_float, "before": loader(0.05)}, 0.15, {"data": 5.05}),
    "float after": ({"body": nothing, "after": log_float}, STEP, {}),
    "float, batches alone": (
        {"marks": False, "body": log_float, "before": loader(0.05)},
        0.15,
        {"data": 5.05},
    ),
    "ready arrays": ({"body": log_ready_array, "before": loader(0.05)}, 0.15, {"data": 5.05}),
    "a rate, then the loader": (
        {
            "inside": lambda loop, step: (loop.log(step, False), loop.work("data", 0.05)),
            "body": log_float,
        },
        0.15,
        {"data": 5.05},
    ),
    "a stray array, then floats": (
        {"before": lambda loop, step: step or loop.log(0), "body": log_float},
        STEP,
        {},
    ),
    "save inside the block": ({"body": float_then_save}, STEP, {"checkpoint": 11.0}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_step_time_and_the_ledger_are_recovered(shape):
    options, step_time, exposed = SHAPES[shape]
    loop = Loop().run(**options)
    assert len(loop.step_times) >= 10
    assert loop.step_times == pytest.approx([step_time] * len(loop.step_times), rel=1e-3)
    assert loop.total("productive") == pytest.approx(STEPS * STEP, abs=1e-2)
    assert sum(interval.seconds for interval in loop.intervals) == pytest.approx(loop.now)
    for phase, seconds in exposed.items():
        assert loop.total(phase) == pytest.approx(seconds, abs=1e-2)


def test_a_compilation_inside_a_step_is_not_step_time():
    def compile_at_50(loop, step):
        if step == 50:
            loop.wait()
            loop.work("compile", 30.0)

    loop = Loop().run(inside=compile_at_50)
    assert max(loop.step_times) == pytest.approx(STEP, rel=1e-3)
    assert loop.total("compile") == pytest.approx(30.0)


def test_a_step_that_ran_under_a_save_gets_no_step_time_rather_than_a_tiny_one():
    def save_then_log(loop, step):
        if step % 10 == 5:
            loop.work("checkpoint", max(0.0, loop.ends[-1] - loop.now) + 1.0)
        log_ready_array(loop, step)

    loop = Loop().run(body=save_then_log)
    assert min(loop.step_times) == pytest.approx(STEP, rel=1e-3)
    assert loop.total("checkpoint") == pytest.approx(10.0, abs=1e-2)


@pytest.mark.parametrize("marks", [True, False])
def test_going_back_to_an_earlier_step_gives_no_false_step_time(marks):
    loop = Loop().run(marks=marks, steps=[*range(50), *range(20, 60)])
    assert len(loop.step_times) > 80
    assert loop.step_times == pytest.approx([STEP] * len(loop.step_times), rel=1e-3)
    assert loop.timeline.completed[0] == 59


def test_arrays_logged_one_step_late_time_their_own_step():
    def log_previous(loop, step):
        if step:
            own = loop.ends.pop()
            loop.log(step - 1)
            loop.ends.append(own)

    loop = Loop().run(body=log_previous)
    assert len(loop.step_times) > 90
    assert loop.step_times == pytest.approx([STEP] * len(loop.step_times), rel=1e-3)


def test_phases_on_other_threads_do_not_count():
    loop = Loop().run(body=log_float, before=lambda loop, step: loop.calls.span("eval", 0, 99, 2))
    assert loop.total("eval") == 0


def test_an_eval_merged_into_the_steps_own_log_is_not_step_time():
    def evaluate_then_log(loop, step):
        if step % 10 == 5:
            loop.work("eval", 1e-6)
            loop.dispatch(1.0)
        loop.log(step)

    loop = Loop().run(body=evaluate_then_log)
    assert max(loop.step_times) == pytest.approx(STEP, rel=1e-3)
    assert loop.total("eval") == pytest.approx(10.0, abs=1e-2)


def accumulate(marks, logs, waits, load, batches=4, dispatches=True):
    """Each step takes several batches, and STEP of the device's time in all."""
    loop = Loop()
    for step in range(STEPS):
        for batch in range(batches):
            is_last = batch == batches - 1
            if marks == "the step" and batch == 0:
                loop.calls.enter_step(step, loop.now, THREAD)
            loop.work("data", load)
            if marks == "each batch":
                loop.calls.enter_step(step, loop.now, THREAD)
            if dispatches or is_last:
                loop.dispatch(STEP / batches if dispatches else STEP)
                loop.now += 0.0005  # what a dispatch costs the host
            has_waited = waits == "each" or (waits == "last" and is_last)
            if has_waited:
                loop.wait()
            if logs == "each" or is_last:
                loop.log(step, arrays=not has_waited, has_loss=has_waited)
            if marks == "each batch" or (marks == "the step" and is_last):
                loop.calls.leave_step(step, loop.now, THREAD, True)
    return loop.run(steps=())


def assert_all_idle_time_is_data(loop):
    idle = loop.now - STEPS * STEP
    assert loop.total("productive") == pytest.approx(STEPS * STEP, rel=0.02)
    assert loop.total("data") == pytest.approx(idle, abs=0.02 * loop.now)
    assert loop.step_times[50] == pytest.approx(loop.now / STEPS, rel=0.02)


@pytest.mark.parametrize("load", [1e-5, 0.01, 0.06])
@pytest.mark.parametrize("marks", ["the step", "each batch", None])
@pytest.mark.parametrize(
    ("logs", "waits"),
    [("each", None), ("each", "each"), ("last", None), ("last", "each"), ("last", "last")],
)
def test_gradient_accumulation(marks, logs, waits, load):
    loop = accumulate(marks, logs, waits, load)
    assert_all_idle_time_is_data(loop)
    assert loop.intervals[50].data_wait == pytest.approx(4 * load)


@pytest.mark.parametrize("load", [0.01, 0.06])
@pytest.mark.parametrize("waits", [None, "last"])
def test_batches_that_are_stacked_for_one_dispatch(waits, load):
    assert_all_idle_time_is_data(accumulate("the step", "last", waits, load, dispatches=False))


def test_a_longer_last_batch_hides_no_wait_in_a_synchronous_loop():
    def three_batches_first(loop, step):
        for _ in range(3):
            loop.work("data", 0.01)
            loop.dispatch(0.8 * STEP)
            loop.wait()
        loop.work("data", 0.01)

    loop = Loop().run(inside=three_batches_first, body=log_float)
    assert loop.total("data") == pytest.approx(STEPS * 0.04)


def test_more_batches_between_logs_than_the_host_may_run_ahead():
    assert_all_idle_time_is_data(accumulate(None, "last", None, 0.0005, batches=50))
