"""Arguments and flags that several commands share."""

from __future__ import annotations

from typing import Annotated, Any

import typer


def flag(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="An id, a name or `latest`.", show_default=False)
]
StoreFlag = Annotated[
    str | None,
    flag("A folder or gs://bucket/path. Default: TPUOBS_STORE, else the local folder.", "--store"),
]
DirFlag = Annotated[
    str | None,
    flag("The journal folder. Default: TPUOBS_DIR, else ~/.local/share/tpuobs.", "--dir"),
]
JsonFlag = Annotated[bool, flag("Print JSON.", "--json")]
