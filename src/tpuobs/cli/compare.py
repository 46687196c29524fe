"""`tpuobs compare`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpuobs.cli import output
from tpuobs.cli.options import JsonFlag, StoreFlag, flag
from tpuobs.model import formatting, parsing
from tpuobs.model.errors import TpuobsError

if TYPE_CHECKING:
    from tpuobs.diagnosis.comparison import Comparison, RunFigures

_FIGURES: tuple[tuple[str, str, Callable[[Any], object]], ...] = (
    ("Step time", "step_time", output.seconds),
    ("Tokens/s", "tokens_per_second", output.number),
    ("MFU", "mfu", output.percent),
    ("Goodput", "goodput", output.percent),
)


def _percentage(typed: str) -> float:
    try:
        number = float(typed.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    # A bare 0.05 could mean 5% or 0.05%.
    if not 0 <= number < math.inf or (0 < number < 1 and "%" not in typed):
        raise ValueError("expected a percentage, such as 5%")
    return number / 100


def _tables(found: Comparison) -> list[Any]:
    runs = found["runs"]
    figures = [
        (title, *(spell(run.get(key)) for run in runs))
        for title, key, spell in _FIGURES
        if any(run.get(key) for run in runs)
    ]

    def spent(run: RunFigures, name: str) -> str:
        seconds = run["seconds"].get(name, 0.0)
        return (
            f"{formatting.duration(seconds)} ({seconds / (sum(run['seconds'].values()) or 1):.0%})"
        )

    names = [
        n
        for n in runs[0]["seconds"] | runs[1]["seconds"]
        if any(run["seconds"].get(n) for run in runs)
    ]
    ledger = [(f"Time: {name}", *(spent(run, name) for run in runs)) for name in names]
    differing = [
        (row["key"], *(None if v is None else str(v)[:60] for v in row["values"]))
        for row in found["differences"]
    ]
    return [
        output.table(("", ">A", ">B"), figures + ledger),
        output.table(("DIFFERS", "A", "B"), differing)
        if differing
        else "Their settings are the same.",
    ]


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="The run to compare with.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The run in question.")],
    fail_if_slower: Annotated[
        str | None, flag("Exit 1 if B's steps are this much longer, such as 5%.")
    ] = None,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> None:
    """Say why one run is slower than another."""
    from tpuobs.diagnosis import comparison
    from tpuobs.reading.history import open_history

    allowed = (
        None
        if fail_if_slower is None
        else parsing.parse("--fail-if-slower", _percentage, fail_if_slower)
    )
    with output.working("Reading the runs"):
        found = comparison.compare(open_history(first, store), open_history(second, store))
    slower_by, (a, b) = found["slower_by"], (run["id"] for run in found["runs"])
    if json:
        output.print_json(found)
    else:
        verdict = (
            ""
            if slower_by is None
            else f" B's steps are {abs(slower_by):.1%} {'longer' if slower_by > 0 else 'shorter'}."
        )
        output.show(f"A is {a}, and B is {b}.{verdict}", *_tables(found))
    if allowed is not None and slower_by is None:
        raise TpuobsError("One of the runs has no timed step, so their speeds cannot be compared.")
    if allowed is not None and slower_by is not None and slower_by > allowed:
        raise typer.Exit(1)
