"""A signal handler can run between any two lines. A trace function stands in for it here."""

import itertools
import sys
import threading

import jax.numpy as jnp
import pytest

import tpuobs

ONE = jnp.ones(())


def use_everything(run):
    run.profile_steps(10**6, 10**6 + 1)
    for step in run.batches([1]):
        with run.step(step), run.phase("update"):
            run.log({"loss": 1.0})
            run.log({"array": ONE})
    run.event("note")
    run.configure({"lr": 0.1}, tokens_per_step=8)
    run.performance()


def interrupted(call, handler):
    """Calls `handler` at each line of tpuobs, and of the locks that it uses, that `call` runs."""

    def trace(frame, event, argument):
        name = frame.f_globals.get("__name__", "")
        if not (name.startswith("tpuobs") or name in ("threading", "queue")):
            return None
        if event == "line":
            handler((frame.f_code, frame.f_lineno))
        return trace

    def traced():
        sys.settrace(trace)
        try:
            call()
        except BaseException as error:
            raised.append(error)

    raised = []
    thread = threading.Thread(target=traced, daemon=True)
    thread.start()
    thread.join(120)
    assert (thread.is_alive(), raised) == (False, [])


@pytest.mark.slow
def test_every_call_may_interrupt_every_other():
    seen = set()

    def handler(line):
        if line not in seen:
            seen.add(line)
            use_everything(run)
            run.log({"handled": 1.0}, len(seen))
            assert run.flush()

    with tpuobs.run() as run:
        interrupted(lambda: (use_everything(run), run.flush()), handler)
    loaded = tpuobs.load(run.id)
    assert len(loaded.series("handled")) == len(seen) > 200
    assert not [e for e in loaded.events if "could not" in e["fields"].get("message", "")]


@pytest.mark.slow
def test_finish_may_interrupt_every_call():
    seen = set()

    def handler(line):
        if line not in seen and len(seen) == attempt:
            seen.add(line)
            run.finish()

    for attempt in itertools.count():
        run = tpuobs.run(id=f"run-{attempt}", close_timeout=60)
        run.log({"before": 1.0})
        interrupted(
            lambda run=run: (use_everything(run), run.flush(float("inf")), run.finish()), handler
        )
        loaded = tpuobs.load(run.id)
        assert (loaded.status, len(loaded.series("before"))) == ("finished", 1)
        if len(seen) == attempt:  # no line was new
            break
    assert len(seen) > 200
