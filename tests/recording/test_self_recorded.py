"""What a run records without being asked."""

import argparse
import dataclasses
import enum
import json
import logging
import subprocess
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuobs
from support.processes import command_json, eventually, script
from tpuobs.model import limits
from tpuobs.recording.process import devices, environment
from tpuobs.recording.values.jsonable import CUT, to_jsonable


def events(name, run="latest"):
    return [event for event in tpuobs.load(run).events if event["name"] == name]


def test_versions_flags_command_commit_and_devices(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=3", "LIBTPU_INIT_ARGS": "--a=1"}
    loop = "import jax\nwith tpuobs.run() as run: run.log({'loss': jax.numpy.ones(())})"
    script(loop, "--api-key", "hunter2", "--max_tokens=5", env=flags, cwd=tmp_path)
    found = command_json("show", "latest")["environment"]
    assert (found["versions"]["jax"], found["git_commit"]) == (jax.__version__, commit)
    assert {"python", "jaxlib"} <= found["versions"].keys()
    assert flags.items() <= found["flags"].items()
    assert found["command"][1:] == ["--api-key", "***", "--max_tokens=5"]
    assert (found["devices"]["backend"], found["devices"]["count"]) == ("cpu", 3)
    subprocess.run([*git, "pack-refs", "--all"], check=True)
    assert environment.git_commit(tmp_path / "deep/train.py") == commit


def test_each_compilation_has_its_function_and_step():
    @jax.jit
    def train_step(x):
        return x.sum()

    batches = [jnp.ones(size) for size in (4, 4, 5)]
    with tpuobs.run() as run:
        for step, batch in enumerate(batches):
            with run.step(step):
                run.log({"loss": train_step(batch)})
    found = [
        (e["step"], e["fields"]["function"], e["fields"]["seconds"] > 0) for e in events("compile")
    ]
    assert found == [(0, "train_step", True), (2, "train_step", True)]


def test_persistent_cache_hits_are_told_from_compilations(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    for expected in (False, True):
        script("import jax\nwith tpuobs.run(): jax.jit(lambda x: x * 2)(1.0)", env=cache)
        assert [event["fields"]["cache_hit"] for event in events("compile")] == [expected]


def test_logging_warnings_become_rate_limited_events_and_logging_is_otherwise_untouched():
    said = script("""
        import logging
        with tpuobs.run():
            logging.getLogger("early").warning("before any handler")
            logging.basicConfig(level=logging.INFO, format="mine: %(message)s")
            logging.info("quiet")
            for n in range(1000):
                logging.warning("loud %d", n)
            logging.error("bad %d", "format")
            logging.error("https://user:hunter2@example.com failed")
    """).stderr
    assert "before any handler" in said
    assert "mine: quiet" in said
    kept = [event["fields"]["message"] for event in events("log")]
    assert kept[:3] == ["before any handler", "loud 0", "loud 1"]
    assert kept[-1] == "https://user:***@example.com failed"
    assert len(kept) < 20


def test_device_memory_is_what_is_in_use_plus_what_is_reserved(monkeypatch):
    stats = {"bytes_in_use": 2, "bytes_reserved": 27, "bytes_limit": 32}
    jnp.ones(1)
    monkeypatch.setattr(
        jax, "local_devices", lambda: [types.SimpleNamespace(memory_stats=stats.copy)]
    )
    with tpuobs.run() as run:
        used = eventually(lambda: tpuobs.load(run.id).series("perf/device_memory_used_bytes"))
    assert (used.values[0], used.steps[0]) == (29, -1)


def slice_of(kind, chips, devices_per_chip):
    return [
        types.SimpleNamespace(device_kind=kind, platform="tpu", coords=[chip % 2, chip // 2, 0])
        for chip in range(chips)
        for _ in range(devices_per_chip)
    ]


@pytest.mark.parametrize(
    ("kind", "devices_per_chip", "peak"),
    [
        ("TPU v3", 2, 123e12),
        ("TPU v4", 1, 275e12),
        ("TPU v4", 2, 275e12),
        ("TPU v5", 1, 459e12),
        ("TPU v5 lite", 1, 197e12),
        ("TPU v6 lite", 1, 918e12),
        ("TPU7x", 2, 2307e12),
    ],
)
def test_peak_flops_count_chips_not_devices(kind, devices_per_chip, peak):
    described = devices.describe(slice_of(kind, 8, devices_per_chip), 4)
    assert (described.peak_flops, described.chips, described.topology) == (8 * peak, 8, "2x4x1")


def test_an_unknown_chip_has_no_mfu_and_one_warning(monkeypatch, capsys):
    jnp.ones(1)
    monkeypatch.setattr(jax, "devices", lambda: slice_of("TPU v99", 4, 1))
    with tpuobs.run(flops_per_step=1e9) as run:
        for step in range(9):
            if step == 6:
                run.configure(peak_flops=1e18)
            run.log({"loss": 1}, step)
            run.flush()
    assert capsys.readouterr().err.count("'TPU v99' is not known") == 1
    assert tpuobs.load(run.id).series("perf/mfu").steps.tolist() == [6, 7, 8]


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Optimiser:
    rate: float = 0.1


def configs():
    import ml_collections
    import omegaconf
    import pydantic

    class Model(pydantic.BaseModel):
        optimiser: Optimiser = Optimiser()

    plain = {"optimiser": {"rate": 0.1}}
    return {
        "dict": plain,
        "dataclass": dataclasses.make_dataclass("Config", ["optimiser"])(Optimiser()),
        "argparse": argparse.Namespace(optimiser=Optimiser()),
        "pydantic": Model(),
        "ml_collections": ml_collections.ConfigDict(plain),
        "omegaconf": omegaconf.OmegaConf.create(plain),
    }


def test_configs_of_every_common_kind_read_back_alike():
    for kind, config in configs().items():
        with tpuobs.run(kind, config=config) as run:
            run.configure({"optimiser": {"decay": 2}})
        assert tpuobs.load(kind).config == {"optimiser": {"rate": 0.1, "decay": 2}}


def test_flags_and_objects_that_give_a_dict_keep_their_values_and_others_warn(capsys):
    from absl import flags

    parsed = flags.FlagValues()
    flags.DEFINE_float("rate", 0.5, "", flag_values=parsed)
    parsed(["train.py", "--rate=0.1"])

    class Strict:
        def __getattr__(self, name):
            raise ValueError(f"no setting {name}")

    like_wandb = type("Config", (Strict,), {"as_dict": lambda self: {"rate": 0.1}})
    like_maxtext = type("HyperParameters", (Strict,), {"get_keys": lambda self: {"rate": 0.1}})
    for config in (parsed, like_wandb(), like_maxtext()):
        with tpuobs.run(config=config) as run:
            pass
        assert tpuobs.load(run.id).config == {"rate": 0.1}
    assert "could not be read" not in capsys.readouterr().err
    tpuobs.run(config=Strict()).finish()
    assert "type Strict could not be read" in capsys.readouterr().err


def test_odd_config_values_become_text_and_cuts_are_marked():
    class Broken:
        def __str__(self):
            raise RuntimeError

    config = {
        "big": list(range(10**6)),
        "colour": Colour.RED,
        "path": Path("/a"),
        "broken": Broken(),
    }
    config |= {"function": logging.info, "dtype": jnp.bfloat16, "nan": float("nan"), "self": config}
    config["self"] = config
    with tpuobs.run(config=config) as run:
        run.event("large", text="é" * 10**6)
    stored = tpuobs.load(run.id).config
    assert stored.pop("big")[-1] == f"{CUT} 999,000 more"
    assert stored == {
        "colour": "Colour.RED",
        "path": "/a",
        "broken": "<unreadable Broken>",
        "function": "logging.info",
        "dtype": stored["dtype"],
        "nan": "NaN",
        "self": "<cycle>",
    }
    assert "bfloat16" in stored["dtype"]
    (large,) = events("large")
    assert large["fields"]["text"].endswith(CUT)
    assert len(json.dumps(large["fields"])) <= limits.EVENT_BYTES


leaves = st.none() | st.floats() | st.integers() | st.text(st.characters()) | st.binary()
trees = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@pytest.mark.slow
@given(trees, st.integers(1, 300))
def test_any_value_becomes_strict_json_within_its_budget(value, copies):
    wide = {str(n): value for n in range(copies)}
    assert len(json.dumps(to_jsonable(wide, 4096), allow_nan=False)) <= 4096
