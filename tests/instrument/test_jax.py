"""The hooks into real JAX and Orbax: what they see, and that they leave the job alone."""

import gc
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpuobs
from support.processes import command_json, script
from tpuobs.instrument import jax_private, jax_programs


def shown(run):
    return command_json("show", run.id)


def floats_with_a_slow_loader(step_function, state, **settings):
    """The device works for 0.05 s in each 0.15 s, which only its programs can show."""
    with tpuobs.run(**settings) as run:
        for step in range(10):
            time.sleep(0.1)
            state, loss = step_function(state)
            run.log({"loss": float(loss)}, step)
    seconds = tpuobs.load(run.id).diagnose().seconds
    return shown(run)["evidence"], 0.4 < seconds["productive"] < seconds["other"]


@pytest.mark.parametrize("kind", ["jit", "compiled", "callback", "donated", "after debug_nans"])
def test_programs_show_the_wait_for_an_unmarked_loader(device, kind):
    def train_step(state):
        state, loss = device.step(state, 0.05)
        if kind == "callback":
            jax.debug.callback(lambda _: None, loss)
        return state, loss

    state = device.warmed_up()
    step = jax.jit(train_step, donate_argnums=0 if kind == "donated" else ())
    if kind == "compiled":
        step = step.lower(state).compile()

    def call(state):
        if kind == "after debug_nans":
            with jax.debug_nans(False):
                pass
        return step(state)

    assert floats_with_a_slow_loader(call, state) == ("programs", True)


def test_with_no_hook_the_run_says_so_and_takes_no_silence_for_idleness(
    device, monkeypatch, capsys
):
    def step(state):
        return device.step(state, 0.05, 0.0)

    state = device.warmed_up()
    assert floats_with_a_slow_loader(step, state, instrument=False) == ("host", False)
    monkeypatch.setattr(jax_private, "post_hook_resetters", lambda: [(jax, "moved")])
    assert floats_with_a_slow_loader(step, state) == ("host", False)
    assert capsys.readouterr().err.count("could not watch JAX's programs") == 1


def test_an_error_in_the_hook_never_reaches_the_job(monkeypatch, capsys):
    double = jax.jit(lambda x: 2 * x)
    monkeypatch.setattr(jax_programs._Program, "report", lambda *_, **__: 1 / 0)
    with tpuobs.run():
        assert [float(double(3.0)) for _ in range(3)] == [6, 6, 6]
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


@pytest.mark.parametrize("when", ["before", "during", "block"])
def test_debug_nans_still_raises(when):
    script(f"""
        import contextlib, jax
        divide = jax.jit(lambda x: jax.numpy.divide(x, x))
        turn_on = lambda now: now == {when!r} and jax.config.update("jax_debug_nans", True)
        def raises():
            divide(1.0), divide(1.0)
            try:
                divide(0.0)
            except FloatingPointError:
                return True
        turn_on("before")
        with tpuobs.run():
            turn_on("during")
            with jax.debug_nans(True) if {when!r} == "block" else contextlib.nullcontext():
                assert raises()
        assert bool(raises()) == ({when!r} != "block")
    """)


def test_neither_a_large_output_nor_its_function_is_kept_alive(device):
    def large(state):
        return jnp.ones((512, 512)) + device.step(state, 0.5)[1]

    step, state = jax.jit(large), device.warmed_up()
    with tpuobs.run():
        step(state)
        output = step(state)
        assert not output.is_ready()
        references = [weakref.ref(output), weakref.ref(step)]
        del output, step
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_a_donated_counter_is_passed_over_for_an_output_that_lasts(device):
    def train_step(state, counter):
        state, loss = device.step(state, 0.03)
        return state, jnp.stack([loss, loss]), counter + 1

    step, state, counter = jax.jit(train_step, donate_argnums=1), device.warmed_up(), jnp.zeros(())
    with tpuobs.run() as run:
        for number in range(20):
            with run.step(number):
                state, _, counter = step(state, counter)
    assert len(tpuobs.load(run.id).series("perf/step_time")) > 10
    assert shown(run)["evidence"] == "programs"


def test_annotations_number_the_steps_even_if_jax_is_imported_after_the_run_opens(device):
    script("""
        with tpuobs.run("annotated") as run:
            from jax.profiler import StepTraceAnnotation
            from standins import device
            state = device.warmed_up()
            for step in range(100, 110):
                with StepTraceAnnotation("train", step_num=step):
                    state, loss = device.step(state, 0.02, 0.0)
                    run.event("note")
                for batch in range(3):
                    with StepTraceAnnotation("eval", step_num=batch):
                        state, score = device.step(state, 0.02, 0.0)
                    run.log({"eval/loss": score}, batch)
        assert "__enter__" not in vars(StepTraceAnnotation)
        assert not [finder for finder in sys.meta_path if "tpuobs" in repr(finder)]
    """)
    run, summary = tpuobs.load("annotated"), command_json("show", "annotated")
    assert (summary["step_source"], summary["last_step"]) == ("annotation", 109)
    assert [e["step"] for e in run.events if e["name"] == "note"] == [*range(100, 110)]
    seconds = run.diagnose().seconds
    assert (seconds["redone"], seconds["eval"] > seconds["productive"]) == (0, True)


def test_compilations_are_still_heard_after_the_listeners_are_cleared():
    total = jax.jit(lambda x: x.sum())
    with tpuobs.run() as run:
        jax.monitoring.clear_event_listeners()
        for size in range(1, 4):
            total(np.ones(size))
    assert shown(run)["events"]["compile"] == 3


@pytest.mark.parametrize("how", ["manager.save(3, args=args)", "manager.restore(0, args=back)"])
def test_an_unmarked_orbax_call_that_outlasts_the_watchdog_is_no_hang(tmp_path, how):
    loop = f"""
        import numpy as np, orbax.checkpoint as ocp
        class Slow(ocp.handlers.JsonCheckpointHandler):
            async def async_save(self, *arguments, **keywords):
                time.sleep(delay)
                return await super().async_save(*arguments, **keywords)
            def restore(self, *arguments, **keywords):
                time.sleep(delay)
                return super().restore(*arguments, **keywords)
        @ocp.args.register_with_handler(Slow, for_save=True)
        class Save(ocp.args.JsonSave): pass
        @ocp.args.register_with_handler(Slow, for_restore=True)
        class Back(ocp.args.JsonRestore): pass
        manager, args, back, delay = ocp.CheckpointManager(sys.argv[1]), Save({{"a": 1}}), Back(), 0
        manager.save(0, args=args)
        manager.wait_until_finished()
        delay = 4
        with tpuobs.run("saving", hang_timeout=1.5) as run:
            for step in range(8):
                with run.step(step):
                    time.sleep(0.1)
                if step == 4:
                    {how}
                    manager.wait_until_finished()
    """
    script(loop, tmp_path / "checkpoints")
    run = tpuobs.load("saving")
    assert "hang" not in [event["name"] for event in run.events]
    assert run.diagnose().seconds["checkpoint" if "save" in how else "restore"] >= 4
