"""Headless Chromium, and the dashboard's server."""

import contextlib
import os
import re
import shutil

from playwright.sync_api import sync_playwright

from support.processes import program, start_command

_NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextlib.contextmanager
def chromium():
    name = next((name for name in _NAMES if shutil.which(name)), _NAMES[0])
    flags = ["--disable-background-networking", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    path = program(name, "apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


def serve_ui(*flags, **options):
    """Returns the page's address."""
    server = start_command("ui", "--port", 0, *flags, **options)
    return re.search(r"http://[^/]+/", server.stdout.readline())[0]
