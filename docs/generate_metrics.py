"""Rewrites docs/metrics.md from the metric catalogue: `python docs/generate_metrics.py`."""

from pathlib import Path

from tpuobs.model.catalogue import METRICS, Metric

PAGE = Path(__file__).with_name("metrics.md")

INTRODUCTION = """\
# Metrics

<!-- Made from src/tpuobs/model/catalogue.py by `python docs/generate_metrics.py`. Do not edit. -->

The [sidecar](sidecar.md) serves these series on `/metrics`. To find the slowest hosts of a run:

```promql
topk(3, tpuobs_run_host_gap_seconds{run="llama"})
```

Units are seconds, bytes and ratios from 0 to 1. A missing reading is absent, never 0. A label with
no value is left out. A series with a journal name is also kept with the run, where `tpuobs dump`
and `tpuobs.load(id).series(name)` read it.

What you log appears as `tpuobs_run_value`, from rank 0 unless `--all-ranks` is set. It is capped at
1,000 series a process; the journal keeps the rest.
"""

# A metric goes under the first heading whose prefix it has.
SECTIONS = {
    "Runs": "tpuobs_run_",
    "Chips and the runtime": "tpuobs_tpu_",
    "The host": "tpuobs_host_",
    "The sidecar": "tpuobs_",
}


def row(metric: Metric) -> str:
    labels = ", ".join(f"`{label}`" for label in metric.labels)
    journal = f"`{metric.journal}`" if metric.journal else ""
    return f"| `{metric.prometheus}` | {metric.kind} | {labels} | {journal} | {metric.help} |"


def render() -> str:
    lines, left = INTRODUCTION.splitlines(), dict(METRICS)
    for heading, prefix in SECTIONS.items():
        lines += ["", f"## {heading}", ""]
        lines += ["| Series | Type | Labels | Journal name | Meaning |", "|---|---|---|---|---|"]
        lines += [row(left.pop(name)) for name in list(left) if name.startswith(prefix)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
