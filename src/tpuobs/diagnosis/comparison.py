"""What differs between two runs, beside how fast each went."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpuobs.diagnosis.ledger import ledger
from tpuobs.model import catalogue
from tpuobs.reading.history import History
from tpuobs.reading.overview import pace


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _settings(history: History) -> dict[str, Any]:
    environment = history.latest("environment")
    # One flag a key, so that a long list shows only what changed.
    flags = {
        variable: dict(flag.partition("=")[::2] for flag in text.split()) if "--" in text else text
        for variable, text in environment.get("flags", {}).items()
    }
    everything = environment | {"flags": flags, "config": history.latest("config")}
    everything |= {
        "command": " ".join(environment.get("command", [])),
        "ranks": history.summary.ranks,
    }
    return {key: value for key, value in flattened(everything) if value != {}}


def differences(histories: Sequence[History]) -> list[dict[str, Any]]:
    """Each setting that is not the same in all, with its value in each run."""
    settings = [_settings(history) for history in histories]
    rows = [(key, [one.get(key) for one in settings]) for key in sorted(set().union(*settings))]
    return [
        {"key": key, "values": values}
        for key, values in rows
        if values.count(values[0]) < len(values)
    ]


def compare(first: History, second: History) -> dict[str, Any]:
    """`slower_by` is how much longer the second's step time is, as a share of the first's."""
    runs: list[dict[str, Any]] = []
    for history in (first, second):
        time, figures = ledger(history), pace(history)
        runs.append(
            {"id": history.summary.id, "step_time": figures.get(catalogue.STEP_TIME)}
            | {
                "mfu": figures.get(catalogue.MFU),
                "tokens_per_second": figures.get(catalogue.TOKEN_RATE),
            }
            | {"goodput": time.goodput, "seconds": time.seconds}
        )
    before, after = (run["step_time"] for run in runs)
    slower_by = after / before - 1 if before and after else None
    return {"runs": runs, "slower_by": slower_by, "differences": differences([first, second])}
