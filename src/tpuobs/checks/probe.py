"""The part of the slice check that uses JAX, in a process that can be killed when it hangs.

It prints a line of JSON after each stage, so that its parent knows how far it got.
"""

import json
import os
import sys
import time
from typing import Any


def _say(stage: str, **found: Any) -> None:
    print("tpuobs-probe", json.dumps({"stage": stage, **found}), flush=True)


def _matmul_seconds(jax: Any, device: Any) -> float:
    side = 8192 if device.platform == "tpu" else 512
    with jax.default_device(device):
        matrix = jax.numpy.ones((side, side), "bfloat16" if device.platform == "tpu" else "float32")
        multiply, times = jax.jit(lambda x: x @ x), []
        for _ in range(12):
            began = time.perf_counter()
            multiply(matrix).block_until_ready()
            times.append(time.perf_counter() - began)
    return min(times)


def main(coordinator: str, hosts: int, rank: int) -> None:
    import jax
    import numpy as np

    _say("joining the other hosts")
    if hosts > 1:
        jax.distributed.initialize(coordinator, hosts, rank)
    _say("starting the backend")
    local = jax.local_devices()
    devices = f"{len(local)} x {local[0].device_kind} of {jax.device_count()}"
    _say("the matmul", backend=local[0].platform, devices=devices)
    _say("the psum", matmul_seconds=[_matmul_seconds(jax, device) for device in local])
    sums = jax.pmap(lambda x: jax.lax.psum(x, "all"), axis_name="all")(np.ones(len(local)))
    is_right = all(
        float(shard.data.sum()) == jax.device_count() for shard in sums.addressable_shards
    )
    _say("done", psum_is_right=is_right)
    if hosts > 1:
        jax.distributed.shutdown()


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    except Exception as error:
        print("tpuobs-probe", json.dumps({"error": repr(error)[:500]}), flush=True)
    os._exit(0)
