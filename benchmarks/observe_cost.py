"""What `tpuobs.ray.observe` adds to an empty call, and how well it reports planted times."""

import os
import statistics
import time

from common import SCRATCH, report, timed  # first, since Ray reads its variables on import

# isort: split
import ray

import tpuobs

CALLS, SECONDS = 20, 0.05


def actor_class():
    class Actor:
        def empty(self):
            pass

        def work(self):
            time.sleep(SECONDS)

    return Actor


os.environ |= {"HOME": str(SCRATCH), "RAY_TMPDIR": str(SCRATCH)}
ray.init("local", num_cpus=2, include_dashboard=False, logging_level="ERROR")
with tpuobs.run("observed"):
    observed = [ray.remote(tpuobs.ray.observe(actor_class())).remote() for _ in range(3)]
    plain = [ray.remote(actor_class()).remote() for _ in range(3)]
    trips = {actor: [] for actor in observed + plain}
    for _ in range(60):
        for actor, times in trips.items():
            times += [timed(lambda: ray.get(actor.empty.remote()))[0] for _ in range(50)]  # noqa: B023
    ray.get([observed[0].work.remote() for _ in range(CALLS)])
ray.shutdown()

with_it, without = (
    statistics.median(t for a in actors for t in trips[a]) for actors in (observed, plain)
)
measured = f"{with_it * 1e6:.0f} us against {without * 1e6:.0f} us, {with_it / without - 1:+.1%}"
report("An empty call's round trip", measured, "5%", with_it < 1.05 * without)
for name, planted in (("running", CALLS * SECONDS), ("queued", SECONDS * sum(range(CALLS)))):
    series = tpuobs.load("observed").series(
        f"perf/ray_{name}_seconds_total", labels={"method": "Actor.work"}
    )
    error = series.values[-1] / planted - 1
    report(f"Time {name}", f"{error:+.1%} of the {planted:g} s planted", "10%", abs(error) < 0.1)
