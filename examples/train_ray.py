"""Trains a byte-level transformer, data-parallel, with one Ray worker a host.

On a TPU Ray cluster, give --accelerator. Without it, this uses two CPU processes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import byte_lm
import jax
import optax
import ray
from jax.sharding import NamedSharding, PartitionSpec

import tpuobs

LAYERS, WIDTH, HEADS, LENGTH, SEQUENCES_PER_HOST = 2, 64, 4, 64, 16
FAULTS = ("straggler", "input", "hang")


def slowed(loader, seconds):
    for batch in loader:
        time.sleep(seconds)
        yield batch


def train(steps, fault):
    sequences = SEQUENCES_PER_HOST * jax.process_count()
    shape = {"layers": LAYERS, "d_model": WIDTH, "heads": HEADS, "seq_len": LENGTH}
    flops = tpuobs.flops.transformer(
        **shape, d_ff=4 * WIDTH, gated_mlp=False, vocab_size=256, batch_size=sequences
    )
    tpuobs.configure(shape, tokens_per_step=sequences * LENGTH, flops_per_step=flops)
    tpuobs.configure(hang_timeout=8 if fault == "hang" else None)
    tpuobs.profile_steps(20, 23)

    mesh = jax.sharding.Mesh(jax.devices(), "hosts")
    split, shared = (
        NamedSharding(mesh, PartitionSpec("hosts")),
        NamedSharding(mesh, PartitionSpec()),
    )
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1e-2, steps // 10, steps)
    optimiser = optax.adamw(schedule)

    @jax.jit
    def train_step(state, batch):
        weights, moments = state
        loss, gradients = jax.value_and_grad(byte_lm.loss)(weights, batch, HEADS)
        updates, moments = optimiser.update(gradients, moments, weights)
        state = jax.lax.with_sharding_constraint(
            (optax.apply_updates(weights, updates), moments), shared
        )
        return state, {"loss": loss, "gradient_norm": optax.tree.norm(gradients)}

    weights = byte_lm.initial_weights(LAYERS, WIDTH, LENGTH)
    state = jax.jit(lambda w: (w, optimiser.init(w)), out_shardings=shared)(weights)
    loader = byte_lm.sample_batches(
        byte_lm.load_text(), SEQUENCES_PER_HOST, LENGTH, jax.process_index()
    )

    if fault == "input" or (fault == "straggler" and jax.process_index() == 1):
        loader = slowed(loader, 0.1)

    for step, rows in zip(range(steps), tpuobs.batches(loader), strict=False):
        if fault == "hang" and step == steps // 2 and jax.process_index() == 1:
            tpuobs.event("planted hang")
            time.sleep(15)
        with tpuobs.step(step):
            state, metrics = train_step(state, jax.make_array_from_process_local_data(split, rows))
            tpuobs.log(metrics)
    jax.block_until_ready(state)
    return tpuobs.current_run().id


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", help="such as v6e-16; by default, two CPU processes")
    parser.add_argument("--slices", type=int, default=1)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--store", help="gs://bucket/path; by default, journals come to the driver")
    parser.add_argument("--fault", choices=FAULTS, help="plant one to look at")
    arguments = parser.parse_args()

    # Workers need byte_lm.py. Sent by value, it travels with the function.
    ray.cloudpickle.register_pickle_by_value(byte_lm)
    ray.init(logging_level="ERROR")
    where = {"accelerator": arguments.accelerator, "slices": arguments.slices}
    if not arguments.accelerator:
        where = {"hosts": 2}
        why = (
            "No --accelerator was given" if "TPU" in ray.cluster_resources() else "No TPU was found"
        )
        print(f"{why}, so this runs on two CPU processes.")
    run_id, *_ = tpuobs.ray.launch(
        train, arguments.steps, arguments.fault, name="byte-lm", store=arguments.store, **where
    )
    ray.shutdown()

    store = ["--store", arguments.store] if arguments.store else []
    for report in ("show", "doctor"):
        print(flush=True)
        subprocess.run([sys.executable, "-m", "tpuobs", report, run_id, *store], check=True)
    command = os.path.relpath(Path(sys.executable).with_name("tpuobs"))
    print("\nNext:")
    untried, *others = (fault for fault in FAULTS if fault != arguments.fault)
    for words, purpose in (
        ([command, "ui", *store], "the dashboard"),
        ([command, "profile", "open", run_id, *store], "the trace, in XProf"),
        (
            [f"make demo FAULT={untried}"],
            f"a fault for the doctor to find (or {', '.join(others)})",
        ),
    ):
        print(f"  {' '.join(words)}   # {purpose}")


if __name__ == "__main__":
    main()
