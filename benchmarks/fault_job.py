"""One rank of the fault benchmark: a real JAX job on the emulated device, following a plan."""

import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import tpuobs

plan, rank = json.loads(sys.argv[1]), int(sys.argv[2])
socket.gethostname = lambda: f"host-{rank}"
jax.distributed.initialize(plan["coordinator"], 4, rank)

from standins import device  # noqa: E402

HEALTHY_STEPS = 30  # no fault is planted before these
SECONDS, noise = plan["step_time"], random.Random(plan["seed"])
mesh = jax.sharding.Mesh(jax.devices(), "hosts")
shared = NamedSharding(mesh, PartitionSpec())


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)
def train_step(state, seconds, loss):
    time.sleep(plan["compile_seconds"])  # as it is traced
    state = jax.numpy.tanh(state @ state) + device.sleep(seconds + 0 * state[0, 0])
    state = jax.lax.pmean(state, "hosts")
    return state, loss + 0 * state.mean()


@jax.jit
def pad(batch):
    return jax.numpy.sort(batch).cumsum()


def active(kind, step):
    for fault in plan["faults"]:
        if fault["kind"] == kind and fault["step"] <= step <= fault["last_step"]:
            return fault if fault["rank"] in (None, rank) else None
    return None


def loader():
    """A fault's size is a share of the real step, which also holds a collective."""
    asked_at = []
    for step in range(plan["first"], plan["stop"]):
        asked_at = [*asked_at, time.monotonic()][:HEALTHY_STEPS]
        slow = active("straggler", step) or active("input_bound", step)
        if slow or active("harmless", step):
            usual = np.median(np.diff(asked_at))
            # A loop that does not wait for its loss hides a step's worth of loading.
            hidden = 0 if plan["synchronous"] else usual
            time.sleep(hidden + slow["size"] * usual if slow else 0.6 * hidden)
        yield step


def misbehave(run, step):
    if active("recompilation", step) and step % 4 == 0:
        pad(np.ones(step))
    if fault := active("checkpoint_stall", step):
        with run.phase("checkpoint"):
            time.sleep(fault["size"])
    if fault := active("stuck", step):
        time.sleep(fault["size"])
    if fault := active("stopped", step):
        subprocess.Popen(["sh", "-c", f"sleep {fault['size']}; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), signal.SIGSTOP)
    if active("killed", step):
        os.kill(os.getpid(), signal.SIGKILL)


def train(run):
    state, previous = jax.device_put(np.ones((16, 16), np.float32), shared), None
    pad(np.ones(1))
    for step in run.batches(loader()):
        misbehave(run, step)
        value = (2 + 6 / (1 + step / 50)) * noise.lognormvariate(0, plan["noise"])
        with run.step(step):
            state, loss = train_step(
                state, SECONDS, math.nan if active("non_finite", step) else value
            )
            run.log(
                {"rate": min(step / 100, 1), "loss": float(loss) if plan["synchronous"] else loss}
            )
        if previous is not None:
            float(previous)
        previous = loss
        if step % plan["eval_every"] == plan["eval_every"] - 1:
            with run.phase("eval"):
                state, score = train_step(state, 12 * SECONDS, value)
                run.log({"eval": {"loss": score}})
                score.block_until_ready()


try:
    with tpuobs.run(id=plan["id"], hang_timeout=2) as opened:
        train(opened)
    jax.distributed.shutdown()
finally:
    os._exit(0)  # after a host has died, JAX's own exit waits minutes for it
