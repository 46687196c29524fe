import contextlib
import dataclasses
import decimal
import enum
import math
import sys
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpuobs
from support.processes import command, script, strict_json
from tpuobs.model import limits


def values(run, name, **which):
    return tpuobs.load(run.id).series(name, **which).values.tolist()


def steps(run, name):
    return tpuobs.load(run.id).series(name).steps.tolist()


def dropped(run):
    return tpuobs.load(run.id)._history.attempts[-1].trainers[0].dropped


def test_log_returns_while_the_array_is_pending_and_the_value_lands_on_its_step(device):
    state = device.warmed_up()
    with tpuobs.run("pending") as run:
        for step in range(3):
            state, loss = device.step(state, 1.0 if step == 0 else 0.0, 10.0 + step)
            run.log({"loss": loss, "rate": 0.5}, step)
        assert not loss.is_ready()
    assert (steps(run, "loss"), values(run, "loss")) == ([0, 1, 2], [10, 11, 12])
    assert steps(run, "rate") == [0, 1, 2]


@pytest.mark.slow
def test_rates_follow_from_the_step_time_and_an_asynchronous_eval_is_not_in_it(device):
    state, amounts = device.warmed_up(), {"tokens_per_step": 1000, "flops_per_step": 1e12}
    with tpuobs.run("rates", peak_flops=4e13, examples_per_step=8, **amounts) as run:
        for step in range(10):
            with run.step(step):
                state, loss = device.step(state, 0.05, 0.0)
                run.log({"loss": loss} | ({"tokens": 3000} if step == 9 else {}))
            if step % 2:
                with run.phase("eval"):
                    state, score = device.step(state, 0.5, 0.0)
                    run.log({"eval": {"loss": score}})
    step_times = np.array(values(run, "perf/step_time"))
    assert 0.025 < step_times.mean() < 0.2  # with the evals it would be 0.27
    assert sum(values(run, "perf/phase_seconds", labels={"phase": "eval"})) > 2
    assert values(run, "perf/mfu") == pytest.approx(1e12 / step_times / 4e13)
    assert values(run, "perf/tflops_per_device") == pytest.approx(1 / step_times)
    assert values(run, "perf/examples_per_second") == pytest.approx(8 / step_times)
    assert sum(values(run, "perf/tokens_per_second") * step_times) > 0
    assert values(run, "perf/tokens_per_second")[-1] * step_times[-1] > 1000
    assert steps(run, "eval/loss") == [1, 3, 5, 7, 9]


def test_without_steps_a_new_one_starts_when_a_name_repeats():
    with tpuobs.run("counted") as run:
        for n in range(3):
            run.log({"loss": n})
            run.log({"rate": n})
            for split in "ab":
                run.log({"score": n}, labels={"split": split})
    assert steps(run, "loss") == steps(run, "rate") == [0, 1, 2]
    assert values(run, "score", labels={"split": "b"}) == [0, 1, 2]


def test_steps_may_come_in_any_order_and_form(device):
    _state, step_to_come = device.step(device.warmed_up(), 0.5, 7.0)
    with tpuobs.run("order") as run:
        for step in (5, np.int64(2), 9.0, jnp.int32(3), step_to_come, 2):
            run.log({"x": len(repr(step.__class__))}, step)
        run.log({"x": 1}, "ten")
        run.log({"x": 1}, 2**60)
    assert steps(run, "x") == [2, 3, 5, 7, 9]
    assert values(run, "x")[0] == len(repr(int))
    assert dropped(run) == {"bad_step": 2}


class Name(enum.Enum):
    LOSS = "loss"


@dataclasses.dataclass
class Metrics:
    accuracy: float


def test_every_kind_of_number_is_kept():
    numpy_types = (np.float16, np.float32, np.longdouble, np.int8, np.uint64, jnp.bfloat16)
    jax_types = (jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, jnp.uint8, jnp.float32)
    threes = [3, 3.0, decimal.Decimal(3), [3], np.array([[3]]), jnp.array([3]), np.array(3)]
    threes += [kind(3) for kind in numpy_types] + [np.array([3], jnp.bfloat16)]
    threes += [jnp.array(3, kind) for kind in jax_types]
    with tpuobs.run("kinds", strict=True) as run:
        run.log({f"v{n}": value for n, value in enumerate(threes)})
        run.log({"flag": True, "jax flag": jnp.array(True), "huge": 10**400, 7: 1.0})
        run.log({Name.LOSS: 1.0, "eval": Metrics(0.5), "layers": [{"norm": 4}]})
    assert [values(run, f"v{n}") for n in range(len(threes))] == [[3]] * len(threes)
    expected = {"flag": 1, "jax flag": 1, "huge": math.inf, "7": 1, "loss": 1}
    for name, value in (expected | {"eval/accuracy": 0.5, "layers/0/norm": 4}).items():
        assert values(run, name) == [value]


@pytest.mark.parametrize("make", [list, np.array, jnp.array, lambda v: list(map(jnp.float32, v))])
def test_a_vector_becomes_series_labelled_by_index(make):
    with tpuobs.run("vector") as run:
        run.log({"norm": make([1.0, 2.0, 3.0])}, labels={"of": "weights"})
    assert [values(run, "norm", labels={"index": n}) for n in range(3)] == [[1], [2], [3]]
    with pytest.raises(KeyError, match="is 3 series"):
        values(run, "norm")


def test_pytorch_tensors_are_detached_and_copied():
    torch = pytest.importorskip("torch", reason="optional: pip install torch")
    kinds = (torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.uint8)
    weight = torch.ones(2, requires_grad=True)
    with tpuobs.run("torch", strict=True) as run:
        run.log({str(kind): torch.tensor(3, dtype=kind) for kind in kinds})
        run.log({"loss": (weight * 2).sum(), "weight": weight})
        weight.data += 1
    assert [values(run, str(kind)) for kind in kinds] == [[3]] * len(kinds)
    assert (values(run, "loss"), values(run, "weight", labels={"index": 1})) == ([4], [1])


def test_a_lazy_xla_tensor_is_never_forced(capsys):
    forced = []
    lazy = types.SimpleNamespace(shape=(), device=types.SimpleNamespace(type="xla"))
    lazy.detach = lazy.tolist = lazy.item = lambda: forced.append(True)
    with tpuobs.run("xla") as run:
        run.log({"loss": lazy})
        run.log({"rate": 1.0}, step=lazy)
    assert not forced
    assert "add_step_closure" in capsys.readouterr().err


def test_unusable_values_are_named_once_and_the_rest_of_the_call_is_kept(capsys):
    donated = jnp.ones(4)
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    unusable = {
        "words": (["a", "b"], "is text"),
        "nothing": (None, "is None"),
        "matrix": (np.ones((2, 2)), "mean or norm"),
        "donated": (donated, "was donated"),
        "long": (np.ones(limits.VECTOR_ELEMENTS + 1), "limit is 1,024"),
        "complex": (jnp.array(1j), "not a real number"),
        "key": (jax.random.key(0), "not a real number"),
        "object": (object(), "not a number"),
    }
    with tpuobs.run("unusable") as run:
        for step in range(3):
            run.log({"loss": step} | {name: value for name, (value, _) in unusable.items()})
        jax.jit(lambda x: run.log({"traced": x}))(1.0)
        run.log(0.5)
    said = capsys.readouterr().err.splitlines()
    assert values(run, "loss") == [0, 1, 2]
    for name, (_, advice) in (unusable | {"traced": (None, "is a tracer")}).items():
        assert [advice in line for line in said if repr(name) in line] == [True]
    assert dropped(run) == {"unusable_value": 3 * len(unusable) + 2}


def test_an_array_donated_after_the_call_costs_only_itself(device, capsys):
    state, counter = device.step(device.warmed_up(), 0.3, 1.0)
    state, loss = device.step(state, 0.0, 2.0)
    with tpuobs.run("donated") as run:
        run.log({"counter": counter, "loss": loss})
        counter.delete()
    assert values(run, "loss") == [2]
    assert "'counter' was not logged: it was donated" in capsys.readouterr().err


def test_later_changes_do_not_reach_the_record():
    plain, array, config = {"a": 1.0}, np.array([1.0]), {"sizes": [1]}
    with tpuobs.run("changed", config=config) as run:
        run.log(plain)
        run.log({"b": array})
        plain["a"] = array[0] = config["sizes"][0] = 9
    assert values(run, "a") == values(run, "b") == tpuobs.load(run.id).config["sizes"] == [1]


def test_non_finite_values_and_any_name_round_trip():
    names = ["timing(s)/gen", "train.loss", "train_loss", 'a"\nb', "../../x", "損失🔥", "\ud800"]
    with tpuobs.run("../odd name/") as run:
        for value in (math.nan, math.inf, -math.inf):
            run.log(dict.fromkeys(names, value))
    rows = [strict_json(line) for line in command("dump", run.id).stdout.splitlines()]
    for name in names:
        assert [r["value"] for r in rows if r["name"] == name] == ["NaN", "Infinity", "-Infinity"]
    assert "/" not in run.id
    assert tpuobs.load("../odd name/").id == run.id


def test_our_own_names_are_not_overwritten():
    with tpuobs.run("reserved") as run:
        run.log({"perf/step_time": 99, "perf/other": 1})
    assert (values(run, "user/perf/step_time"), values(run, "perf/other")) == ([99], [1])


def test_limits_on_names_labels_and_series_are_counted():
    with tpuobs.run("limits") as run:
        run.log({"x" * 257: 1, "kept": 1})
        run.log({"y": 1}, labels={"long": "x" * 257})
        run.log({f"m{n}": n for n in range(limits.SERIES_PER_RUN + 5)})
        run.log({"kept": 2})
    assert values(run, "kept") == [1, 2]
    assert dropped(run) == {"bad_name": 1, "bad_labels": 1, "series_limit": 6}


def test_strict_raises_instead_of_warning():
    with tpuobs.run("strict", strict=True) as run:
        with pytest.raises(tpuobs.TpuobsError, match="is text"):
            run.log({"note": "text"})
        with pytest.raises(tpuobs.TpuobsError, match="flops_per_step"):
            run.configure(flops_per_step=-1)


def test_many_threads_lose_and_repeat_nothing():
    def work(name):
        for step in range(5000):
            tpuobs.log({name: step}, step)

    with tpuobs.run("threads") as run:
        threads = [threading.Thread(target=work, args=(f"t{n}",)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    frame = tpuobs.load(run.id).to_pandas(all_attempts=True)
    assert [frame[frame.name == f"t{n}"].value.tolist() for n in range(4)] == [[*range(5000)]] * 4


@pytest.mark.slow
def test_a_loop_that_does_nothing_but_log_loses_nothing():
    with tpuobs.run("tight", close_timeout=120) as run:
        for step in range(400_000):
            run.log({"a": 1.0, "b": 2.0}, step)
    assert len(steps(run, "b")) == 400_000


def test_flush_makes_a_live_run_readable(device):
    with tpuobs.run("live") as run:
        run.log({"loss": device.step(device.warmed_up(), 0.3, 4.0)[1]})
        assert run.flush()
        assert (values(run, "loss"), tpuobs.load(run.id).status) == ([4], "running")
        assert strict_json(command("runs", "--json").stdout)[0]["status"] == "running"


def test_with_no_run_or_disabled_everything_does_nothing(folder, monkeypatch):
    monkeypatch.setenv("TPUOBS_DISABLED", " True ")
    with tpuobs.run("off") as run, run.step(0), tpuobs.phase("eval"), tpuobs.profile():
        tpuobs.log({"loss": 1})
        tpuobs.event("note")
        tpuobs.configure({"a": 1})
        tpuobs.profile_steps(1, 2)
        assert list(tpuobs.batches([1, 2])) == list(run.batches([1, 2])) == [1, 2]
    assert tpuobs.current_run() is None
    assert not folder.exists()


def test_importing_and_running_load_only_the_standard_library():
    loaded = script("""
        import threading
        assert threading.active_count() == 1
        with tpuobs.run("light", store="gs://bucket/runs") as run:
            run.log({"loss": 1})
        print(*{name.partition(".")[0] for name in sys.modules})
    """).stdout.split()
    bare = script("print(*sys.modules)").stdout.split()
    assert set(loaded) - set(bare) - sys.stdlib_module_names == set()


@pytest.mark.parametrize("opening_step", [None, 0])
@pytest.mark.parametrize("marks", [True, False])
def test_a_log_before_a_resumed_loop_is_not_thousands_of_steps(opening_step, marks):
    with tpuobs.run("resumed") as run:
        run.log({"parameters": 1e9}, opening_step)
        for step in (5000, 5001, 5002, 5003, 9000, 9001):
            with run.step(step) if marks else contextlib.nullcontext():
                time.sleep(0.03)
                run.log({"loss": 1.0}, step)
    assert min(values(run, "perf/step_time")) >= 0.03
    assert sum(values(run, "perf/steps")) <= 7


def test_steps_logged_in_bursts_give_no_absurd_step_time():
    with tpuobs.run("bursts") as run:
        for first in range(0, 20, 5):
            time.sleep(0.25)
            for step in range(first, first + 5):
                run.log({"loss": 1.0}, step)
    assert min(values(run, "perf/step_time")) > 0.02


def test_values_whose_step_array_was_donated_are_kept_and_counted(device, capsys):
    state = device.warmed_up()
    with tpuobs.run("counted") as run:
        for number in range(3):
            state, step = device.step(state, 0.2, 0.0)
            run.log({"loss": number}, step)
            step.delete()
    assert (steps(run, "loss"), values(run, "loss")) == ([0, 1, 2], [0, 1, 2])
    assert "Steps are being counted" in capsys.readouterr().err
