"""Trains a byte-level transformer, data-parallel, with one Ray task a host.

On a Ray cluster with TPUs it uses every TPU host. Anywhere else it uses two CPU processes.
"""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path

import ray

import tpuobs

LAYERS, WIDTH, HEADS, LENGTH, SEQUENCES_PER_HOST = 2, 64, 4, 64, 16


def train(steps):
    import byte_lm
    import jax
    import optax
    from jax.sharding import NamedSharding, PartitionSpec

    sequences = SEQUENCES_PER_HOST * jax.process_count()
    shape = {"layers": LAYERS, "d_model": WIDTH, "heads": HEADS, "seq_len": LENGTH}
    flops = tpuobs.flops.transformer(
        **shape, d_ff=4 * WIDTH, gated_mlp=False, vocab_size=256, batch_size=sequences
    )
    tpuobs.configure(shape, tokens_per_step=sequences * LENGTH, flops_per_step=flops)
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

    for step, rows in zip(range(steps), tpuobs.batches(loader), strict=False):
        with tpuobs.step(step):
            state, metrics = train_step(state, jax.make_array_from_process_local_data(split, rows))
            tpuobs.log(metrics)
    jax.block_until_ready(state)
    return tpuobs.current_run().id


@ray.remote(max_calls=1)  # jax.distributed cannot start twice in one process
def worker(steps, store, **joining):
    import jax

    jax.distributed.initialize(**joining)
    with tpuobs.run("byte-lm", store=store):
        return train(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--store", help="gs://bucket/path; needed on more than one machine")
    arguments = parser.parse_args()

    ray.init(runtime_env={"working_dir": str(Path(__file__).parent)}, logging_level="ERROR")
    chips = [int(node["Resources"]["TPU"]) for node in ray.nodes() if "TPU" in node["Resources"]]
    if chips:  # JAX finds the rest of a TPU slice by itself
        tasks = [
            worker.options(resources={"TPU": n}).remote(arguments.steps, arguments.store)
            for n in chips
        ]
    else:
        print("No TPU was found, so this runs on two CPU processes, with no chip readings.")
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        on_cpu = worker.options(num_cpus=0, runtime_env={"env_vars": {"JAX_PLATFORMS": "cpu"}})
        joining = {"coordinator_address": address, "num_processes": 2}
        tasks = [
            on_cpu.remote(arguments.steps, arguments.store, process_id=n, **joining) for n in (0, 1)
        ]
    run_id = ray.get(tasks)[0]
    ray.shutdown()

    store = ["--store", arguments.store] if arguments.store else []
    print(flush=True)
    subprocess.run([sys.executable, "-m", "tpuobs", "show", run_id, *store], check=True)
    command = os.path.relpath(Path(sys.executable).with_name("tpuobs"))
    print("\nNext:")
    for words in (["runs"], ["dump", run_id]):
        print(" ", command, *words, *store)


if __name__ == "__main__":
    main()
