"""Puts the page together, for the server or as one file."""

from __future__ import annotations

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

from tpuobs.model import formatting
from tpuobs.model.errors import TpuobsError
from tpuobs.ui.run_cache import RunCache
from tpuobs.ui.views import VIEWS

_STATIC = Path(__file__).with_name("static")
_STYLES = ("vendor/uPlot.min.css", "style.css")
_SCRIPTS = (
    "vendor/uPlot.iife.min.js",
    "dom.js",
    "data.js",
    "chart.js",
    "heatmap.js",
    "list.js",
    "overview.js",
    "curves.js",
    "profiles.js",
    "records.js",
    "app.js",
)
_MOST_CHARTS, _MOST_PROFILES = 500, 4


def to_json(value: Any) -> str:
    return json.dumps(formatting.json_ready(value), separators=(",", ":"))


def _inline(names: tuple[str, ...]) -> tuple[str, str]:
    """The files' text, and the source that lets just that text past a content security policy."""
    text = "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in names)
    return text, f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def page(embedded: dict[str, Any] | None = None) -> str:
    (style, style_hash), (script, script_hash) = _inline(_STYLES), _inline(_SCRIPTS)
    policy = f"default-src 'none'; script-src {script_hash}; style-src {style_hash}; img-src data:"
    policy += "; connect-src 'self'" if embedded is None else ""
    licence = (_STATIC / "vendor/uPlot.LICENSE").read_text(encoding="utf-8")
    # With no "<" in it, no name or log line can end the element that holds the data.
    data = to_json(embedded).replace("<", "\\u003c")
    return f"""<!doctype html>
<!-- This page includes uPlot. {licence} -->
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>tpuobs</title><link rel="icon" href="data:,"><style>{style}</style></head>
<body><noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="embedded">{data}</script>
<script>{script}</script></body></html>
"""


def report(cache: RunCache, run_id: str) -> str:
    """The page, with the answer to every question that it will ask."""
    run, answers = cache.open(run_id), {}

    def answer(view: str, **query: str) -> Any:
        try:
            found = VIEWS[view](run, query)
        except TpuobsError as error:
            found = {"error": str(error)}
        answers[" ".join([view, *query.values()])] = found
        return found

    for view in ("header", "overview", "heatmap", "events", "details"):
        answer(view)
    metrics = answer("metrics")
    for name in metrics["logged"][:_MOST_CHARTS] + metrics["derived"]:
        answer("series", name=name)
    for reading in answer("system"):
        answer("readings", name=reading["name"])
    for capture in [one for one in answer("profiles") if one["files"]][-_MOST_PROFILES:]:
        answer("profile", capture=capture["name"])
    return page({"run": run_id, "answers": answers})
