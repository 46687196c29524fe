"""The sidecar with 8 chips and a live run: CPU, memory and scrape time, then 10,000 polls."""

import statistics
import sys
import time

import psutil
from common import NAMES, SCRATCH, cpu_seconds, report, timed

import tpuobs
from standins.runtime import pci_tree
from support.processes import SidecarProcess, fetch, start, wait_for_line
from tpuobs.collectors.device_chip_map import DeviceChipMap
from tpuobs.collectors.runtime import Runtime
from tpuobs.collectors.tpumonitoring import TpuMonitoring

SECONDS, POLLS = 120, 10_000


def megabytes(process):
    return process.memory_info().rss / 1e6


def steady_state():
    chips = {"TPUOBS_SYSFS": pci_tree(SCRATCH / "sys", 8)}
    sidecar = SidecarProcess("--interval", "5", env=chips)
    process, scrapes = psutil.Process(sidecar.process.pid), []
    with tpuobs.run("live") as run:
        sidecar.page_where(lambda page: page.value("collector_success", collector="tpumonitoring"))
        before, began = cpu_seconds(process), time.monotonic()
        for step in range(10 * SECONDS):
            run.log(dict.fromkeys(NAMES, step / 7), step)
            time.sleep(0.1)
            if step % 150 == 149:
                scrapes.append(timed(lambda: fetch(f"http://{sidecar.address}/metrics"))[0])
        share = (cpu_seconds(process) - before) / (time.monotonic() - began)
        series, (child,) = len(sidecar.page().samples), process.children()
    report("CPU, the SDK's child included", f"{share:.2%} of a core", "1.5%", share < 0.015)
    measured = f"{megabytes(process):.0f} MB, and {megabytes(child):.0f} MB for the SDK's child"
    report("Resident memory", measured, "80 MB without the child", megabytes(process) < 80)
    scrape = statistics.median(scrapes) * 1e3
    report(f"A scrape of {series} series", f"{scrape:.1f} ms", "20 ms", scrape < 20)
    sidecar.process.terminate()


def many_polls():
    chip_map, own, peaks = DeviceChipMap([]), psutil.Process(), [0.0, 0.0]
    runtime, sdk = Runtime(chip_map), TpuMonitoring(chip_map, interval=0.03, agent_interval=0.4)
    for poll in range(POLLS):
        assert runtime.poll().problem is sdk.poll().problem is None
        if poll % 50 == 0:
            total = megabytes(own) + megabytes(psutil.Process(sdk._process._child.pid))
            half = 2 * poll // POLLS
            peaks[half] = max(peaks[half], total)
    sdk.close()
    measured = f"a peak of {peaks[0]:.0f} MB in the first half, {peaks[1]:.0f} MB in the second"
    report(f"Memory over {POLLS:,} polls", measured, "bounded", peaks[1] < 1.03 * peaks[0])


wait_for_line(start(sys.executable, "-m", "standins.runtime", 8, stdin=-1))
steady_state()
many_polls()
