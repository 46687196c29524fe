"""How long the dashboard takes to draw, from a server that has read nothing yet."""

import time

import numpy as np
from common import NAMES, SCRATCH, report

from support.browser import chromium, serve_ui
from support.generated import Attempt
from support.processes import fetch


def measure(browser, what, store, route, selector, target):
    url, page = serve_ui("--store", SCRATCH / store), browser.new_page()
    fetch(url)
    began = time.perf_counter()
    page.goto(url + route)
    page.wait_for_selector(selector, state="attached")
    seconds = time.perf_counter() - began
    page.close()
    report(what, f"{seconds:.2f} s", f"{target} s", seconds < target)


long = Attempt(ranks=1, steps=1_667_000)
long.values = {name: long.random.normal(2, 1, 1_667_000).astype(np.float32) for name in NAMES}
long.write(SCRATCH / "long")
for ranks in (256, 1024):
    Attempt(ranks, 10_000, seed=1).lose("data", 0.02, rank=7).write(SCRATCH / f"{ranks}")
for number in range(1000):
    Attempt(ranks=1, steps=20).write(SCRATCH / "many", f"run-{number}")

with chromium() as browser:
    browser.new_page().goto("about:blank")
    measure(
        browser, "First chart of 10 million values", "long", "#/run/run/model", ".chart canvas", 1
    )
    for ranks in (256, 1024):
        what, route = f"Heat map of {ranks:,} hosts", "#/run/run/performance"
        measure(browser, what, f"{ranks}", route, ".heatmap canvas", 3 * ranks // 256)
    measure(browser, "List of 1,000 runs", "many", "", "td a", 1)
