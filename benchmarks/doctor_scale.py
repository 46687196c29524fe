"""`tpuobs doctor` on generated runs of many ranks and steps."""

import os
import subprocess

from common import FOLDER, report, timed

from support.generated import Attempt
from support.processes import start_command, strict_json


def measure(ranks, steps):
    """Seconds, and the most memory in GB, for the whole command."""
    name = f"{ranks}-by-{steps}"
    Attempt(ranks, steps, seed=1).lose("data", 0.02, slice(steps // 2, None), 7).write(FOLDER, name)

    def doctor():
        process = start_command("doctor", name, "--json", stderr=subprocess.DEVNULL)
        return process.stdout.read(), os.wait4(process.pid, 0)[2]

    seconds, (printed, usage) = timed(doctor)
    assert [(f["kind"], f["rank"]) for f in strict_json(printed)["findings"]] == [("straggler", 7)]
    return seconds, usage.ru_maxrss / 1e6


def spelled(seconds, memory):
    return f"{seconds:.2f} s and {memory:.2f} GB"


base = measure(256, 10_000)
report("256 ranks, 10,000 steps", spelled(*base), "5 s and 1 GB", base[0] < 5 and base[1] < 1)
for ranks, steps, factor in ((256, 100_000, 10), (1024, 10_000, 4)):
    larger = measure(ranks, steps)
    met = all(now <= factor * before for now, before in zip(larger, base, strict=True))
    report(
        f"{ranks:,} ranks, {steps:,} steps", spelled(*larger), f"at most {factor} times that", met
    )
