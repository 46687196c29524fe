"""Loops as other people write them. benchmarks/real_loops.py measures how close the times are."""

import itertools
import math
import time
import weakref

import jax.numpy as jnp
import pytest

import tpuobs
from support.processes import command, command_json, eventually, script
from tpuobs import timing


def points(run, name, **which):
    series = tpuobs.load(run.id).series(name, **which)
    return series.steps.tolist(), series.values.tolist()


def seconds(run):
    return tpuobs.load(run.id).diagnose().seconds


@pytest.mark.slow
def test_a_clean_exit_keeps_every_value_while_steps_keep_ending(device):
    state = device.warmed_up()
    with tpuobs.run(close_timeout=3) as run:
        for step in range(25):
            state, loss = device.step(state, 0.2, float(step))
            run.log({"loss": loss}, step)
    assert points(run, "loss") == ([*range(25)], [*range(25)])


@pytest.mark.parametrize(
    "ending",
    [
        "raise OSError",
        "signal.signal(15, lambda *_: run.finish()); signal.raise_signal(15)",
        "signal.signal(15, lambda *_: sys.exit(0)); signal.raise_signal(15)",
        "jax.monitoring.record_event('/jax/orbax/write/preemption')",
    ],
)
def test_after_an_exception_a_signal_or_a_preemption_the_timeout_is_a_hard_limit(device, ending):
    said = script(f"""
        import jax, signal
        from standins import device
        state = device.warmed_up()
        try:
            with tpuobs.run(close_timeout=2) as run:
                for step in range(30):
                    state, loss = device.step(state, 1.0, 0.0)
                    run.log({{"loss": loss}}, step)
                {ending}
        finally:
            os._exit(int(loss.is_ready()))
    """).stderr
    assert "still not ready" in said


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("first", [0, 1])
def test_steps_that_start_again_each_epoch_hide_no_value(capsys, marks, first):
    with tpuobs.run() as run:
        for epoch in range(3):
            for step in range(first, first + 4):
                with run.step(step) if marks else run.phase("update"):
                    run.log({"rate": epoch}, step)
                    time.sleep(0.002)
                    run.log({"loss": epoch}, step)
            run.log({"val_loss": epoch}, step)
            run.log({"val_accuracy": epoch}, epoch)
    expected = ([*range(first, first + 12)], [0] * 4 + [1] * 4 + [2] * 4)
    assert points(run, "loss") == points(run, "rate") == expected
    assert points(run, "val_loss")[0] == [first + 3, first + 7, first + 11]
    assert points(run, "val_accuracy")[0] == [0, 1, 2]
    assert seconds(run)["redone"] == 0
    assert capsys.readouterr().err.count("new epoch") == 1


def test_pending_step_arrays_that_start_again_hide_no_value(device):
    state = device.warmed_up()
    with tpuobs.run() as run:
        for step in [*range(4)] * 3:
            state, number = device.step(state, 0.05, float(step))
            run.log({"loss": 1.0}, number)
    assert points(run, "loss")[0] == [*range(12)]


def test_a_mean_loss_for_each_epoch_does_not_take_the_clock_but_a_later_stages_loss_does(capsys):
    with tpuobs.run() as run:
        for step in range(20):
            run.log({"pretrain/loss" if step < 15 else "finetune/loss": 1.0}, step)
            if step % 5 == 4:
                run.log({"loss": 1.0}, step // 5)
    assert (points(run, "loss")[0], tpuobs.runs()[0].last_step) == ([0, 1, 2, 3], 19)
    assert "new epoch" not in capsys.readouterr().err


def test_the_save_that_a_rollback_returns_to_was_not_redone():
    with tpuobs.run() as run:
        for step in [*range(8), *range(5, 8)]:
            with run.step(step):
                time.sleep(0.02)
            if step == 4:
                with run.phase("checkpoint"):
                    time.sleep(0.5)
    assert seconds(run)["checkpoint"] >= 0.5


def test_a_return_to_the_first_step_after_a_restore_is_a_rollback():
    with tpuobs.run() as run:
        for attempt in range(2):
            with run.phase("restore"):
                pass
            for step in range(5):
                time.sleep(0.02)
                run.log({"loss": attempt}, step)
    assert points(run, "loss") == ([*range(5)], [1] * 5)
    assert seconds(run)["redone"] >= 0.08


@pytest.mark.slow
def test_an_eval_neither_starts_nor_rewinds_the_clock_and_the_loss_is_named():
    with tpuobs.run() as run:
        run.log({"eval/loss": 9.0}, 0)
        time.sleep(2)
        for step in range(1, 21):
            time.sleep(0.005)
            run.log({"train/z_loss": 3.0, "train/loss": 1.0}, step)
            for batch in range(5 * (step % 5 == 0)):
                run.log({"eval/loss": 8.0}, batch)
    spent, (summary,) = seconds(run), command_json("runs")
    assert (spent["redone"], spent["startup"] >= 2, spent["productive"] < 2) == (0, True, True)
    assert (summary["loss"], summary["loss_name"], summary["last_step"]) == (1, "train/loss", 20)
    assert "1 (train/loss)" in command("runs").stdout
    assert "first step 1" in command("show").stdout


def test_named_phases_are_a_steps_work_inside_it_or_when_they_say_so(device):
    state = device.warmed_up()
    with tpuobs.run() as run:
        for step in range(6):
            with run.phase("rollout", productive=True):
                state, _ = device.step(state, 0.05, 0.0)
            with run.step(step):
                with run.phase("update"):
                    state, loss = device.step(state, 0.05, 0.0)
                    run.log({"loss": loss})
                with run.phase("probe", productive=False):
                    state, _ = device.step(state, 0.05, 0.0)
    spent = seconds(run)
    assert (spent["productive"] > 0.5, spent["probe"] > 0.25) == (True, True)
    assert tpuobs.runs()[0].step_time > 0.09


@pytest.mark.parametrize("make", [list, jnp.array])
@pytest.mark.parametrize("given", [True, False])
def test_stacked_vectors_are_consecutive_steps(make, given):
    with tpuobs.run() as run:
        for step in (0, 2000):
            values = {"loss": make([float(n) for n in range(step, step + 2000)]), "rate": 0.5}
            run.log(values, step if given else None, stacked=True)
    assert points(run, "loss") == ([*range(4000)], [*range(4000)])
    assert (points(run, "rate")[0], tpuobs.runs()[0].last_step) == ([0, 2000], 3999)


@pytest.mark.parametrize("amount", [math.inf, math.nan, -1.0, 1e308, 10**400])
def test_no_amount_stops_recording(amount):
    with tpuobs.run(strict=True) as run:
        for step in range(10):
            with run.step(step):
                run.log({"loss": 1.0, "tokens": 100.0 if step < 4 else amount})
            run.flush()
    assert (len(points(run, "loss")[0]), tpuobs.runs()[0].status) == (10, "finished")


def test_one_slow_step_does_not_end_step_timing():
    with tpuobs.run() as run:
        for step in range(20):
            with run.step(step):
                time.sleep(0.5 * (step == 5))
            run.flush()
    assert points(run, "perf/step_time")[0] == [*range(1, 20)]


@pytest.mark.slow
def test_a_rate_is_a_total_over_a_time_and_the_same_everywhere():
    with tpuobs.run(tokens_per_step=1000, flops_per_step=1e9, peak_flops=1e12) as run:
        assert run.performance() == {}
        for step, _ in enumerate(run.batches(time.sleep(0.5 * (n % 10 == 5)) for n in range(21))):
            with run.step(step):
                time.sleep(0.02)
        run.flush()
        live = run.performance()
    (listed,), shown = command_json("runs"), command_json("show")
    compared = command_json("compare", run.id, run.id)["runs"][0]
    assert listed["step_time"] >= 0.07 > shown["median_performance"]["perf/step_time"]
    assert listed["tokens_per_second"] == pytest.approx(1000 / listed["step_time"])
    for key in ("step_time", "tokens_per_second", "mfu"):
        found = {listed[key], shown[key], shown["performance"][f"perf/{key}"], compared[key]}
        assert found == {listed[key]}
        assert live[f"perf/{key}"] == pytest.approx(listed[key])
    assert 0 < live["perf/goodput"] < 0.5


def test_a_stored_run_is_timed_again_to_the_same_rows_when_the_rules_change(device, monkeypatch):
    state = device.warmed_up()
    with tpuobs.run(tokens_per_step=8) as run:
        for step, _ in enumerate(run.batches(range(30))):
            with run.step(step):
                state, loss = device.step(state, 0.02, 0.0)
                run.log({"loss": loss})
            if step % 10 == 3:
                with run.phase("eval"):
                    run.flush()
    live = tpuobs.load(run.id).to_pandas()
    monkeypatch.setattr(timing, "RULES_VERSION", timing.RULES_VERSION + 1)
    assert tpuobs.load(run.id).to_pandas().equals(live)
    monkeypatch.setattr("tpuobs.timing.rates.SHORT_STEP", 10**9)  # as if that rule were mended
    assert 0 < len(points(run, "perf/step_time")[0]) < (live.name == "perf/step_time").sum()


def test_an_event_between_rare_logs_has_the_step_at_which_it_happened(device):
    state = device.warmed_up()
    with tpuobs.run() as run:
        for step in range(30):
            state, loss = device.step(state, 0.002, 0.0)
            if step % 10 == 9:
                run.log({"loss": loss}, step)
            if step == 24:
                run.event("here")
    assert [e["step"] for e in tpuobs.load(run.id).events if e["name"] == "here"] == [24]


@pytest.mark.slow
def test_the_watchdog_learns_from_a_long_gap_that_ends(monkeypatch):
    monkeypatch.setattr("tpuobs.recording.monitors.watchdog._LEAST_PATIENCE", 1.0)

    def hangs():
        return sum(event["name"] == "hang" for event in tpuobs.load(run.id).events)

    with tpuobs.run() as run:
        for step in range(60):
            with run.step(step):
                time.sleep(0.02)
            if step == 20:
                eventually(hangs)
                time.sleep(2)
            if step == 50:
                time.sleep(2.5)
    assert hangs() == 1


class Loader:
    epoch = 0

    def __len__(self):
        return 3

    def __iter__(self):
        return Position()


class Position:
    index = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.index == 3:
            raise StopIteration
        self.index += 1
        return self.index

    def get_state(self):
        return self.index


def test_batches_keeps_the_loaders_length_attributes_and_passes(capsys):
    loader = Loader()
    with tpuobs.run() as run:
        batches = run.batches(loader)
        batches.epoch = 4
        assert (len(batches), loader.epoch, [*batches], [*batches]) == (3, 4, [1, 2, 3], [1, 2, 3])
        iterator = iter(batches)
        assert (next(iterator), iterator.get_state(), [*batches]) == (1, 1, [1, 2, 3])
        assert isinstance(iterator, Position)
        assert [len([*zip(range(3), batches, strict=False)]) for _ in range(3)] == [3, 3, 3]
        assert (next(batches), [*batches], [*batches]) == (1, [2, 3], [1, 2, 3])
        assert "starts again" not in capsys.readouterr().err
        assert [[*itertools.islice(batches, 2)] for _ in range(2)] == [[1, 2], [1, 2]]
        assert "starts again" in capsys.readouterr().err
        assert not hasattr(run.batches(iter([])), "__len__")


def test_batches_holds_no_old_batch_and_records_the_loaders_error():
    made = []

    def make():
        assert [reference() for reference in made] == [None] * len(made)
        if len(made) == 2:
            raise OSError("shard 7 is corrupt")
        batch = Loader()
        made.append(weakref.ref(batch))
        return batch

    with tpuobs.run() as run, pytest.raises(OSError, match="shard 7"):
        for batch in run.batches(iter(make, None)):
            del batch
    (event,) = [e for e in tpuobs.load(run.id).events if e["name"] == "loader_error"]
    assert event["fields"]["message"] == "shard 7 is corrupt"
