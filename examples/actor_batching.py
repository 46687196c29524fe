"""Why is the accelerator idle while every core is busy? Many tiny calls to one actor.

This runs the same work twice, one row a call and then in batches. The model is a stand-in that
takes 2 ms a call whatever its size, as a small batch does on an accelerator.
"""

import time

import numpy as np
import ray

import tpuobs

CALLERS, ROWS_EACH = 8, 256


@ray.remote(num_cpus=0)
@tpuobs.ray.observe
class Model:
    def predict(self, rows):
        time.sleep(0.002)
        return rows.sum(axis=1)


@ray.remote(num_cpus=0)
def caller(model, batch_size):
    rows = np.ones((ROWS_EACH, 64), dtype=np.float32)
    for start in range(0, ROWS_EACH, batch_size):
        ray.get(model.predict.remote(rows[start : start + batch_size]))


def total(run, name):
    return run.series(f"perf/ray_{name}_total").values[-1]


ray.init(logging_level="ERROR", ignore_reinit_error=True)
for name, batch_size in (("one-row-a-call", 1), ("batched", 128)):
    with tpuobs.run(name):
        model = Model.remote()
        ray.get([caller.remote(model, batch_size) for _ in range(CALLERS)])
    run = tpuobs.load(name)
    calls = total(run, "calls")
    print(
        f"{name}: {calls:.0f} calls of {total(run, 'argument_bytes') / calls:,.0f} bytes; "
        f"in all, {total(run, 'queued_seconds'):.2f} s queued, "
        f"{total(run, 'running_seconds'):.2f} s running, "
        f"and callers blocked for {total(run, 'blocked_seconds'):.2f} s"
    )
print("For the diagnosis: tpuobs doctor one-row-a-call")
