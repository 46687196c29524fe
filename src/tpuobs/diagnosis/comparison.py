"""What differs between two runs, beside how fast each went."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from tpuobs.diagnosis.ledger import ledger
from tpuobs.model import catalogue
from tpuobs.reading.history import History
from tpuobs.reading.overview import pace


class Difference(TypedDict):
    key: str
    values: list[Any]  # one for each run


class RunFigures(TypedDict):
    id: str
    step_time: float | None
    mfu: float | None
    tokens_per_second: float | None
    goodput: float | None
    seconds: dict[str, float]


class Comparison(TypedDict):
    """What `tpuobs compare --json` prints."""

    runs: list[RunFigures]
    slower_by: float | None  # how much longer the second's steps are, as a share of the first's
    differences: list[Difference]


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


def differences(histories: Sequence[History]) -> list[Difference]:
    """Each setting that is not the same in all, with its value in each run."""
    settings = [_settings(history) for history in histories]
    rows = [(key, [one.get(key) for one in settings]) for key in sorted(set().union(*settings))]
    return [
        {"key": key, "values": values}
        for key, values in rows
        if values.count(values[0]) < len(values)
    ]


def _figures(history: History) -> RunFigures:
    time, figures = ledger(history), pace(history)
    return RunFigures(
        id=history.summary.id,
        step_time=figures.get(catalogue.STEP_TIME),
        mfu=figures.get(catalogue.MFU),
        tokens_per_second=figures.get(catalogue.TOKEN_RATE),
        goodput=time.goodput,
        seconds=time.seconds,
    )


def compare(first: History, second: History) -> Comparison:
    runs = [_figures(first), _figures(second)]
    before, after = (run["step_time"] for run in runs)
    slower_by = after / before - 1 if before and after else None
    return Comparison(runs=runs, slower_by=slower_by, differences=differences([first, second]))
