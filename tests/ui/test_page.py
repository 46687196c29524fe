"""The dashboard, in a real browser."""

import math
import time

import jax.numpy as jnp
import pytest
from playwright.sync_api import expect

import tpuobs
from support.browser import chromium, serve_ui
from support.generated import Attempt
from support.processes import SidecarProcess, command, eventually, start_script

MARKUP = "<img src=x onerror=alert(1)></script>"
TABS = {
    "Overview": "Where the time went",
    "Model": MARKUP,
    "Performance": "Longest wait: rank 0",
    "System": "Duty cycle",
    "Profiles": "No TPU in this trace",
    "Logs and events": f"text={MARKUP}",
    "Details": f"key {MARKUP}",
}

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """Fails the test on any console error, dialog, or request to anywhere else."""
    opened, faults = browser.new_page(viewport={"width": 1400, "height": 1000}), []
    opened.set_default_timeout(90_000)
    opened.on("console", lambda message: message.type == "error" and faults.append(message.text))
    for event in ("pageerror", "dialog"):
        opened.on(event, lambda what: faults.append(what))
    opened.on(
        "request", lambda r: r.url.startswith(("http://127.0.0.1", "file:")) or faults.append(r)
    )
    yield opened
    opened.close()
    assert faults == []


def plotted(page, name):
    """The chart's points that have a value, by their x."""
    chart = page.locator(f".chart[data-name='{name}']")
    chart.locator("canvas").wait_for()
    xs, *lines = chart.evaluate("chart => chart.plot.data")
    return [{x: y for x, y in zip(xs, line, strict=True) if y is not None} for line in lines]


def test_every_tab_of_a_real_run_live_and_as_a_report(page, runtime, tmp_path):
    SidecarProcess("--collector", "runtime")
    with tpuobs.run(MARKUP, id="real", config={f"key {MARKUP}": MARKUP}) as run:
        run.profile_steps(3, 5)
        run.event(MARKUP, text=MARKUP)
        for step in range(12):
            with run.step(step):
                time.sleep(0.03)
                run.log(
                    {"loss": jnp.ones(4).sum() / (step + 1) if step != 7 else math.nan, MARKUP: 1}
                )
        eventually(lambda: tpuobs.load("real").series("tpu/duty_cycle_ratio", labels={"chip": 0}))
    loss = tpuobs.load("real").series("loss")
    command("report", "real", "-o", tmp_path / "real.html")

    for url in (serve_ui() + "#/run/real/overview", (tmp_path / "real.html").as_uri()):
        page.goto(url)
        expect(page.locator("h1")).to_contain_text(MARKUP)
        expect(page.locator(".finding")).to_contain_text("loss became NaN at step 7")
        for tab, text in TABS.items():
            page.get_by_role("link", name=tab).press("Enter")
            expect(page.locator("main > div:last-child")).to_contain_text(text)
            if tab == "Model":
                expected = {s: v for s, v in zip(loss.steps, loss.values, strict=True) if s != 7}
                assert plotted(page, "loss") == [expected]
            if tab == "System":
                assert [set(line.values()) for line in plotted(page, "Duty cycle")] == [
                    {0.5},
                    {0.51},
                    {0.52},
                    {0.53},
                ]
            assert page.locator("img, .problem").count() == 0
    page.get_by_role("button", name="Light / dark").click()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_a_spike_survives_and_zoom_is_linked_shareable_and_exact(page, folder):
    run = Attempt(ranks=3, steps=50_000, seed=1).lose("data", 0.05, rank=2)
    run.values["loss"][31_337], run.values["other"] = 99, run.steps
    run.write(folder)
    url = serve_ui()
    page.goto(f"{url}#/run/run/model")
    (points,) = plotted(page, "loss")
    assert (points[31_337], len(points) < 1300) == (99, True)
    box = page.locator(".u-over").first.bounding_box()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 50, steps=4)
    page.mouse.up()
    eventually(lambda: 24_000 < min(plotted(page, "other")[0]) < 26_000)
    assert "from=" in page.url
    page.goto(f"{url}#/run/run/model?from=31300&to=31400&smooth=0.5&log=1")
    eventually(lambda: len(plotted(page, "loss")[0]) == 103)
    raw, smoothed = plotted(page, "loss")
    assert raw == {step: run.values["loss"][step] for step in range(31_299, 31_402)}
    assert 45 < smoothed[31_337] < 55
    page.get_by_role("link", name="Performance").click()
    expect(page.locator("main")).to_contain_text("Longest wait: rank 2 (host-2), 33.3%")


def test_the_list_searches_sorts_and_compares(page, folder):
    page.goto(serve_ui())
    expect(page.locator(".empty")).to_contain_text("No runs yet")
    for name, steps in (("small-a", 300), ("small-b", 100), ("large", 200)):
        run = Attempt(steps=steps).lose("data", 0.1 * (name == "large"))
        run.notes[0].append((0, 0, {"kind": "config", "values": {"steps": steps, "same": 1}}))
        run.write(folder, name)
    expect(page.locator("tr", has_text="large")).to_contain_text("50%input_bound")
    page.get_by_role("button", name="Step", exact=True).click()
    expect(page.locator("td a")).to_have_text(["small-b", "large", "small-a"])
    page.get_by_label("Search runs").fill("SMALL")
    expect(page.locator("td a")).to_have_count(2)
    for name in ("small-a", "small-b"):
        page.get_by_label(f"Select {name}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("tbody tr")).to_have_text(["config.steps300100"])
    assert [len(line) for line in plotted(page, "loss")] == [300, 100]


def test_a_live_run_advances_and_capture_gives_a_profile_that_xprof_opens(page, device):
    start_script("""
        from standins import device
        state, run = device.warmed_up(), tpuobs.run(id="live")
        for step in range(10**9):
            with run.step(step):
                state, loss = device.step(state, 0.05, 1.0)
                run.log({"loss": loss})
    """)
    eventually(lambda: tpuobs.runs()[0].step_time)
    page.goto(serve_ui() + "#/run/live/model")
    before = max(plotted(page, "loss")[0])
    eventually(lambda: max(plotted(page, "loss")[0]) > before + 20)
    page.get_by_role("link", name="Profiles").click()
    page.get_by_role("button", name="Capture").click()
    expect(page.locator(".capture")).to_contain_text("1 rank done")
    expect(page.locator(".capture table")).to_contain_text("compute")
    page.get_by_role("button", name="Open in XProf").click()
    assert page.request.get(page.get_by_role("link", name="XProf is at").get_attribute("href")).ok
