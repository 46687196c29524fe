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


def round_trips(rounds, calls):
    """The medians with and without `observe`. The actors take turns, to share any noise."""
    trips = {actor: [] for actor in observed + plain}
    for _ in range(rounds):
        for actor, times in trips.items():
            times += [timed(lambda: ray.get(actor.empty.remote()))[0] for _ in range(calls)]  # noqa: B023
    return [statistics.median(t for a in group for t in trips[a]) for group in (observed, plain)]


os.environ |= {"HOME": str(SCRATCH), "RAY_TMPDIR": str(SCRATCH)}
ray.init("local", num_cpus=2, include_dashboard=False, logging_level="ERROR")
with tpuobs.run("observed"):
    observed = [ray.remote(tpuobs.ray.observe(actor_class())).remote() for _ in range(3)]
    plain = [ray.remote(actor_class()).remote() for _ in range(3)]
    ray.get([actor.__ray_ready__.remote() for actor in observed + plain])
    first, sustained = round_trips(rounds=8, calls=10), round_trips(rounds=60, calls=50)
    ray.get([observed[0].work.remote() for _ in range(CALLS)])
ray.shutdown()

for what, (with_it, without) in (("each stamped", first), ("sustained", sustained)):
    change = with_it / without - 1
    measured = f"{with_it * 1e6:.0f} us against {without * 1e6:.0f} us, {change:+.1%}"
    report(f"An empty call's round trip, {what}", measured, "5%", change < 0.05)
for name, planted in (("running", CALLS * SECONDS), ("queued", SECONDS * sum(range(CALLS)))):
    series = tpuobs.load("observed").series(
        f"perf/ray_{name}_seconds_total", labels={"method": "Actor.work"}
    )
    error = series.values[-1] / planted - 1
    report(f"Time {name}", f"{error:+.1%} of the {planted:g} s planted", "10%", abs(error) < 0.1)
