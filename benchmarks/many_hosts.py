"""32 real processes in one run, and generated runs of 256 and 1,024 hosts through a store."""

import os
from functools import partial

from common import FOLDER, SCRATCH, report, timed

import tpuobs
from standins.gcs import Gcs
from support.generated import Attempt
from support.processes import (
    command_json,
    detached_sidecars,
    finish,
    start_script,
    wait_for_line,
)

LOOP = """
    with tpuobs.run("many", sidecar=True, store=sys.argv[1], close_timeout=120) as run:
        print("ready")
        sys.stdin.read()
        for step in range(200):
            with run.step(step):
                time.sleep(0.02)
                run.log({"loss": step})
"""

ranks = [
    start_script(LOOP, SCRATCH / "store", env={"RANK": n, "WORLD_SIZE": 32}, stdin=-1)
    for n in range(32)
]
for process in ranks:
    wait_for_line(process)
for process in ranks:
    process.stdin.close()
    process.stdin = None
finish(ranks[0])
sidecars = len(detached_sidecars(FOLDER))
for process in ranks[1:]:
    finish(process)
(run,) = tpuobs.runs(SCRATCH / "store")
kept = sum(len(tpuobs.load("many", SCRATCH / "store").series("loss", rank=n)) for n in range(32))
measured = (
    f"{run.ranks} ranks in {run.attempts} attempt, {kept:,} values in the store, {sidecars} sidecar"
)
report("32 processes", measured, "6,400 values", (run.ranks, run.attempts, kept) == (32, 1, 6400))

seconds = {}
for hosts in (256, 1024):
    Attempt(hosts, 2000, seed=1).lose("data", 0.02, rank=7).write(SCRATCH / f"{hosts}")
    with Gcs(page_size=1000) as gcs:
        os.environ["STORAGE_EMULATOR_HOST"], store = gcs.url, ("--store", f"gs://bucket/{hosts}")
        for words in (("sync", "--dir", SCRATCH / f"{hosts}"), ("runs",), ("doctor", "run")):
            seconds[words[0], hosts], found = timed(partial(command_json, *words, *store))
        assert found["findings"][0]["rank"] == 7
for what in ("sync", "runs", "doctor"):
    small, large = seconds[what, 256], seconds[what, 1024]
    measured = f"{small:.1f} s for 256 hosts, {large:.1f} s for 1,024"
    report(f"{what} through the GCS stand-in", measured, "at most 4 times", large <= 4 * small)
