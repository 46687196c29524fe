"""The doctor's precision and recall, on real four-process JAX jobs with planted faults.

Each faulty job has every fault once, in a random order and at a random rank and size, and ends
with a kill and a restart from an earlier step. The analysis sees only the journals.

usage: faults.py [FIRST_SEED [FAULTY_JOBS [HEALTHY_JOBS]]]
"""

import json
import random
import shutil
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from common import SCRATCH, report

import tpuobs
from standins import runtime as standin
from support.processes import SidecarProcess, finish, free_port, start

# For each fault: how many steps it lasts, the range of its size, and whether it is on one rank.
FAULTS = {
    "straggler": (60, (0.1, 0.6), True),
    "input_bound": (50, (0.15, 0.6), False),
    "harmless": (30, (0, 0), True),
    "recompilation": (16, (0, 0), False),
    "checkpoint_stall": (1, (3, 4), True),
    "stuck": (1, (3.5, 4.5), True),
    "stopped": (1, (3.5, 4.5), True),
    "non_finite": (8, (0, 0), False),
}
FOUND_AS = {"stuck": "hang", "stopped": "hang", "killed": "lost_host"}
CHIP_FAULTS = ("throttling", "ici_link", "idle_chip", "hbm_pressure")


def new_plan(chance, seed, is_faulty):
    faults, step = [], 30
    for kind in chance.sample(sorted(FAULTS), len(FAULTS)) if is_faulty else ():
        steps, sizes, on_one = FAULTS[kind]
        size = sizes[0] if chance.random() < 0.25 else chance.uniform(*sizes)
        rank = chance.randrange(4) if on_one else None
        faults.append(
            {"kind": kind, "rank": rank, "size": size, "step": step, "last_step": step + steps - 1}
        )
        step += steps + chance.randrange(25, 35)
    if is_faulty:
        faults.append(
            {"kind": "killed", "rank": chance.randrange(4), "step": step, "last_step": step}
        )
    return {
        "id": f"job-{seed}",
        "seed": seed,
        "faults": faults,
        "first": 0,
        "stop": step + 50 if is_faulty else 200,
        "step_time": chance.uniform(0.035, 0.05),
        "synchronous": chance.random() < 0.5,
        "compile_seconds": 0 if is_faulty else chance.uniform(0, 4),
        "eval_every": chance.randrange(60, 120),
        "noise": chance.uniform(0.01, 0.15),
    }


def run_ranks(plan):
    plan = plan | {"coordinator": f"127.0.0.1:{free_port()}"}
    command = (sys.executable, Path(__file__).with_name("fault_job.py"), json.dumps(plan))
    for process in [
        start(*command, n, env={"TPUOBS_DIR": SCRATCH / f"host-{n}"}) for n in range(4)
    ]:
        finish(process, None)


def spoil_chips(runtime, chance, chips, ended):
    """From a random moment on, each of the four faults is on its own chip."""
    begins, began = {kind: chance.uniform(8, 20) for kind in CHIP_FAULTS}, time.monotonic()
    throttle, score, growth = chance.randint(1, 9), chance.randint(6, 10), chance.uniform(0.15, 0.3)
    while not ended.wait(0.2):
        since = {kind: time.monotonic() - began - moment for kind, moment in begins.items()}
        runtime.throttles[chips["throttling"]] = throttle * (since["throttling"] > 0)
        runtime.links[chips["ici_link"]] = score * (since["ici_link"] > 0)
        duty = {n: chance.uniform(70, 99) for n in range(4)}
        duty[chips["idle_chip"]] *= since["idle_chip"] < 0
        used = dict.fromkeys(range(4), 10 * standin.GIB)
        used[chips["hbm_pressure"]] += int(max(0, since["hbm_pressure"]) * growth * standin.GIB)
        runtime.metrics |= {
            standin.DUTY_CYCLE: standin.per_device(duty),
            standin.HBM_USED: standin.per_device(used),
        }


def run_job(seed, is_faulty):
    """Returns the diagnosis, what was planted, and the seconds of work that were thrown away."""
    chance, ended = random.Random(seed), threading.Event()
    plan, watched = new_plan(chance, seed, is_faulty), chance.randrange(4)
    chips = {kind: chance.randrange(4) for kind in CHIP_FAULTS}
    with standin.Runtime(loaders=False) as runtime:
        flags = ("--dir", SCRATCH / f"host-{watched}", "--interval", 1, "--host-agent-interval", 1)
        sidecar = SidecarProcess(*flags, "--export", "none", "--collector", "tpumonitoring")
        if is_faulty:
            threading.Thread(target=spoil_chips, args=(runtime, chance, chips, ended)).start()
        run_ranks(plan)
        ended.set()
        sidecar.process.terminate()
        finish(sidecar.process)
    planted, thrown_away = plan["faults"], 0
    if is_faulty:
        steps = chance.randrange(10, 20)
        run_ranks(
            plan
            | {"faults": [], "first": planted[-1]["step"] - steps, "stop": planted[-1]["step"] + 5}
        )
        planted = planted + [{"kind": k, "rank": watched, "chip": str(n)} for k, n in chips.items()]
        thrown_away = steps * plan["step_time"]
    for rank in range(4):
        own = SCRATCH / f"host-{rank}" / plan["id"]
        shutil.copytree(own, SCRATCH / "all" / plan["id"], dirs_exist_ok=True)
        shutil.rmtree(own)
    return tpuobs.load(plan["id"], SCRATCH / "all").diagnose(), planted, thrown_away


def matches(finding, fault):
    if finding.kind != FOUND_AS.get(fault["kind"], fault["kind"]):
        return False
    if "chip" in fault:
        chip = finding.evidence.get("chip") or finding.evidence["link"].partition("chip")[2][0]
        return (finding.rank, chip) == (fault["rank"], fault["chip"])
    # When the coordinator is killed, JAX aborts the others at once, and nobody can be named.
    unknowable = fault["kind"] == "killed" and fault["rank"] == 0 and finding.rank is None
    near = (
        fault["step"] - 10 <= (finding.last_step or finding.step)
        and finding.step <= fault["last_step"] + 10
    )
    return near and (fault["rank"] in (None, finding.rank) or unknowable)


def main(first_seed=2000, faulty=20, healthy=20):
    cases, caught, raised, right, noisy, unnamed = Counter(), Counter(), Counter(), Counter(), 0, 0
    for seed in range(first_seed, first_seed + faulty + healthy):
        diagnosis, planted, thrown_away = run_job(seed, seed < first_seed + faulty)
        noisy += bool(diagnosis.findings and not planted)
        for finding in diagnosis.findings:
            raised[finding.kind] += 1
            unnamed += finding.kind == "lost_host" and finding.rank is None
            if any(matches(finding, fault) for fault in planted):
                right[finding.kind] += 1
            else:
                print(
                    f"seed {seed}: false {finding.kind} at {finding.step}: {finding.message}",
                    flush=True,
                )
        for fault in (fault for fault in planted if fault["kind"] != "harmless"):
            cases[fault["kind"]] += 1
            if any(matches(finding, fault) for finding in diagnosis.findings):
                caught[fault["kind"]] += 1
            else:
                print(f"seed {seed}: missed {fault}", flush=True)
        if planted:  # a rollback is no finding, but redone time; it may hold an eval as well
            cases["rollback"] += 1
            caught["rollback"] += (
                0.6 * thrown_away < diagnosis.seconds["redone"] < 1.5 * thrown_away + 1
            )
    for fault in sorted(cases.keys() | (raised.keys() - FOUND_AS.values())):
        kind = FOUND_AS.get(fault, fault)
        precision = right[kind] / raised[kind] if raised[kind] else 1
        recall = caught[fault] / cases[fault] if cases[fault] else 1
        measured = f"recall {caught[fault]}/{cases[fault]}"
        measured += f", precision {right[kind]}/{raised[kind]}" if raised[kind] else ""
        report(fault, measured, "0.95 of each", min(precision, recall) >= 0.95)
    print(f"lost_host named nobody {unnamed} times.")
    report("Healthy runs with a finding", f"{noisy} of {healthy}", "none", not noisy)


main(*map(int, sys.argv[1:]))
