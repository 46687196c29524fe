"""Real MaxText on a CPU, judged by its own log. `make frameworks` runs this."""

import os
import re
import statistics
import subprocess
from pathlib import Path

import pytest

import tpuobs
from support import offline
from support.processes import ROOT, command_json

offline.go_offline()

ENVIRONMENT = ROOT / ".venv-frameworks"
STEPS, EVAL_INTERVAL, CHECKPOINT_PERIOD, PEAK_FLOPS = 300, 100, 140, 1e12
SETTINGS = f"""
    run_name=maxtext hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic
    base_emb_dim=128 base_mlp_dim=256 base_num_decoder_layers=2 base_num_query_heads=2
    base_num_kv_heads=2 head_dim=64 vocab_size=512 max_target_length=128 per_device_batch_size=8
    attention=dot_product dtype=float32 enable_goodput_recording=false monitor_goodput=false
    steps={STEPS} eval_interval={EVAL_INTERVAL} eval_steps=10
    enable_checkpointing=true checkpoint_period={CHECKPOINT_PERIOD} managed_mldiagnostics=true
""".split()
STEP_LINE = re.compile(
    r"completed step: (\d+), seconds: ([\d.]+), TFLOP/s/device: ([\d.]+), "
    r"Tokens/s/device: ([\d.]+), .*? loss: ([\d.]+)"
)


def train(folder, *settings):
    """Returns MaxText's own seconds, TFLOP/s, tokens a second and loss, by step."""
    (base,) = ENVIRONMENT.glob("lib/*/site-packages/maxtext/configs/base.yml")
    variables = {"HOME": folder, "TPUOBS_STORE": folder / "store", "TPUOBS_PEAK_FLOPS": PEAK_FLOPS}
    done = subprocess.run(
        [
            *(ENVIRONMENT / "bin/python", Path(__file__).with_name("maxtext_drop_in.py"), base),
            *(*SETTINGS, f"base_output_directory={folder / 'output'}", *settings),
        ],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
    return {int(step): [*map(float, rest)] for step, *rest in STEP_LINE.findall(done.stdout)}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("log_period", [None, 1])
def test_the_drop_in_agrees_with_maxtexts_own_log(tmp_path, log_period):
    own = train(tmp_path, *([f"log_period={log_period}"] if log_period else []))
    # MaxText counts an eval or a save in the next step's time, and its first is only a dispatch.
    plain = [
        figures
        for step, figures in own.items()
        if step and step % EVAL_INTERVAL != 1 and step % CHECKPOINT_PERIOD != 1
    ]
    tflops, tokens = (statistics.harmonic_mean([row[n] for row in plain]) for n in (1, 2))
    seconds = statistics.mean(row[0] for row in plain)

    store = tmp_path / "store"
    shown = command_json("show", "maxtext", "--store", store)
    print(f"\nstep time {shown['step_time']:.4f} s against MaxText's {seconds:.4f} s")
    print(f"tokens/s {shown['tokens_per_second']:,.0f} against MaxText's {tokens:,.0f}")
    assert shown["step_time"] == pytest.approx(seconds, rel=0.05)
    assert shown["tokens_per_second"] == pytest.approx(tokens, rel=0.05)
    assert shown["mfu"] == pytest.approx(tflops * 1e12 / PEAK_FLOPS, rel=0.07)  # it prints 2 digits
    assert (shown["status"], shown["last_step"]) == ("finished", STEPS - 1)
    assert (shown["step_source"], shown["evidence"]) == ("annotation", "programs")

    run = tpuobs.load("maxtext", store)
    loss = run.series("loss")
    assert len(loss) == STEPS // (log_period or 100)
    assert loss.values == pytest.approx([own[step][3] for step in loss.steps], abs=1e-3)
    saves = {event["step"] for event in run.events if event["name"] == "checkpoint"}
    assert saves == {0, CHECKPOINT_PERIOD, 2 * CHECKPOINT_PERIOD, STEPS - 1}
    diagnosis = run.diagnose()
    assert (diagnosis.seconds["redone"], diagnosis.findings) == (0, [])
    assert min(diagnosis.seconds["eval"], diagnosis.seconds["checkpoint"]) > 0
