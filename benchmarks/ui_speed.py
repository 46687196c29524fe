"""How long the dashboard takes to draw, from a server that has read nothing yet."""

import statistics
import time

import numpy as np
from common import NAMES, SCRATCH, report

from support.browser import chromium, serve_ui
from support.generated import Attempt
from support.processes import end_all, fetch

# Timed in the page: Playwright's own waits look only twice a second.
DRAWN = """selector => new Promise(resolve => {
    const look = () =>
        document.querySelector(selector) ? resolve(performance.now()) : requestAnimationFrame(look);
    look();
})"""


def seconds_to_draw(browser, store, route, selector):
    url, page = serve_ui("--store", SCRATCH / store), browser.new_page()
    fetch(url)
    time.sleep(1)  # a new tab keeps Chromium busy for a moment, on the server's cores
    page.goto(url + route)
    seconds = page.evaluate(DRAWN, selector) / 1000
    page.close()
    end_all(SCRATCH)
    return seconds


def measure(browser, what, store, route, selector, target):
    seconds = statistics.median(seconds_to_draw(browser, store, route, selector) for _ in range(3))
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
