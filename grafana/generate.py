"""Writes the dashboards' JSON: `python grafana/generate.py [FOLDER]`."""

import sys
from pathlib import Path

import fleet
import host
import run
from grafana_foundation_sdk.cog.encoder import JSONEncoder

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("dashboards")
for module in (fleet, run, host):
    encoded = JSONEncoder(sort_keys=True, indent=2).encode(module.dashboard().build())
    (folder / f"{module.__name__}.json").write_text(encoded + "\n")
