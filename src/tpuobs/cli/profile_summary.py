"""`tpuobs profile summary`."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpuobs.cli import output
from tpuobs.cli.options import JsonFlag, StoreFlag, flag
from tpuobs.cli.profile import CaptureFlag, fetch_capture
from tpuobs.model import formatting, layout
from tpuobs.model.errors import RunNotFoundError, TpuobsError

if TYPE_CHECKING:
    from tpuobs.profiles.trace_summary import Summary

_SHARES = (">COMPUTE", ">COLLECTIVES", ">COPIES", ">IDLE")
_MOST_CHIPS = 16


def _traces(target: str, store: str | None, capture: str | None) -> list[Path]:
    path = Path(target).expanduser()
    if path.is_file():
        return [path]
    if in_folder := sorted(path.glob(f"*{layout.TRACE_SUFFIX}")):
        return in_folder
    if target.endswith(".pb"):
        raise TpuobsError(f"There is no file {target}.")
    return fetch_capture(target, store, capture)[1]


def summary(
    target: Annotated[
        str, typer.Argument(metavar="RUN|FILE", help="A run, or an .xplane.pb file.")
    ],
    capture: CaptureFlag = None,
    against: Annotated[str | None, flag("Compare with this run, file or capture of RUN.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many ops to show.")] = 10,
    store: StoreFlag = None,
    json: JsonFlag = False,
) -> None:
    """Show where a capture's device time went."""
    from tpuobs.profiles.trace_summary import changes, summarise

    traces, others = _traces(target, store, capture), None
    if against:
        try:
            others = _traces(against, store, None)
        except RunNotFoundError:
            if Path(target).exists():
                raise
            others = _traces(target, store, against)
    with output.working("Reading the traces"):
        found = summarise(traces)
        changed = changes(found, summarise(others)) if others else None
    if json:
        output.print_json({**found, "changes": changed} if changed else found)
    elif changed:
        output.show(*_changes(changed, top))
    else:
        output.show(_facts(found), found["warning"], _ops(found, top), *_places(found))


def _facts(found: Summary) -> Any:
    files, chips = formatting.plural(len(found["hosts"]), "trace"), len(found["chips"])
    facts = [("Of", f"{files}, " + (f"{chips} x {found['device']}" if chips else "no TPU"))]
    if steps := found["steps"]:
        median = formatting.duration(statistics.median(step["seconds"] for step in steps))
        where = (
            "on the device" if found["steps_timed_on"] == "device" else "on the host, dispatch only"
        )
        facts.append(
            ("Steps", f"{steps[0]['step']} to {steps[-1]['step']}; median {median} {where}")
        )
    if found["shares"]:
        facts.append(("Time", ", ".join(f"{s:.1%} {name}" for name, s in found["shares"].items())))
    if found["peak_hbm_bytes"]:
        facts.append(("Peak HBM", formatting.size(found["peak_hbm_bytes"])))
    if found["bound_by"]:
        facts.append(("Bound by", found["bound_by"]))
    return output.table(("", ""), facts)


def _ops(found: Summary, top: int) -> Any:
    total = sum(op["seconds"] for op in found["ops"])
    rows = [
        (
            *(
                op["name"],
                output.seconds(op["seconds"]),
                output.percent(op["seconds"] / (total or 1)),
            ),
            *(op["count"], op["category"], op["bound_by"] or ""),
        )
        for op in found["ops"][:top]
    ]
    bound = "BOUND BY" if found["chips"] else ""
    return rows and output.table(("OP", ">TIME", ">SHARE", ">COUNT", "KIND", bound), rows)


def _share_cells(row: dict[str, Any]) -> list[object]:
    shares = [output.percent(share) for share in (row["shares"] or {}).values()] or [None] * 4
    return [*shares, output.text(f"<- stands out: {row['odd']}" if row["odd"] else "", "yellow")]


def _places(found: Summary) -> list[Any]:
    chips, hosts = found["chips"], found["hosts"]
    shown = chips if len(chips) <= _MOST_CHIPS else [chip for chip in chips if chip["odd"]]
    by_chip = [(chip["host"], chip["chip"], *_share_cells(chip)) for chip in shown]
    by_host = [(host["host"], *_share_cells(host)) for host in hosts]
    return [
        chips and len(hosts) > 1 and output.table(("HOST", *_SHARES, ""), by_host),
        by_chip and output.table(("HOST", ">CHIP", *_SHARES, ""), by_chip),
    ]


def _changes(changed: dict[str, Any], top: int) -> list[Any]:
    figures: list[tuple[object, ...]] = []
    for title, key, spell in (
        ("Step time", "step_time", formatting.duration),
        ("Peak HBM", "peak_hbm_bytes", formatting.size),
    ):
        if changed[key]["now"] and changed[key]["before"]:
            figures.append((title, spell(changed[key]["before"]), spell(changed[key]["now"])))
    before, now = changed["shares"]["before"], changed["shares"]["now"]
    for name in now if before and now else ():
        figures.append((name.capitalize(), output.percent(before[name]), output.percent(now[name])))
    ops = [
        (
            *(op["name"], output.seconds(op["before"]), output.seconds(op["seconds"])),
            ("-" if op["change"] < 0 else "+") + formatting.duration(abs(op["change"])),
        )
        for op in changed["ops"][:top]
    ]
    return [
        figures and output.table(("", ">BEFORE", ">NOW"), figures),
        output.table((f"OP (a {changed['per']})", ">BEFORE", ">NOW", ">CHANGE"), ops),
    ]
