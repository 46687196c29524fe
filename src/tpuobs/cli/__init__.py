"""The `tpuobs` command. Each command imports what it needs when it runs."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import tpuobs
from tpuobs.cli import (
    check,
    compare,
    doctor,
    logs,
    profile,
    profile_summary,
    runs,
    sidecar,
    top,
    ui,
)
from tpuobs.model.errors import SettingError, TpuobsError
from tpuobs.model.formatting import printable

app = typer.Typer(
    help="Observability for training on TPUs. RUN is an id, a name (its newest run) or `latest`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    runs.runs,
    runs.show,
    doctor.doctor,
    compare.compare,
    runs.dump,
    runs.rm,
    ui.ui,
    ui.report,
    top.top,
    logs.logs,
    check.check,
    sidecar.sidecar,
    sidecar.sync,
):
    app.command()(command)

profiles = typer.Typer(help="Capture, list, summarise and open XProf traces.", no_args_is_help=True)
profiles.command("capture")(profile.capture)
profiles.command("list")(profile.list_captures)
profiles.command("summary")(profile_summary.summary)
profiles.command("open")(profile.open_capture)
app.add_typer(profiles, name="profile")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tpuobs {tpuobs.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="tpuobs")
    except BrokenPipeError:  # as in `tpuobs dump | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except TpuobsError as error:
        print(f"tpuobs: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingError) else 1)
    except OSError as error:
        about = f"{error.filename}: " if error.filename else ""
        print(f"tpuobs: {printable(about)}{error.strerror or error}.", file=sys.stderr)
        sys.exit(1)
