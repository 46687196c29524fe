"""Prints for people and for programs. Users' text is never read as markup or escape codes."""

from __future__ import annotations

import contextlib
import json
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tpuobs.model import formatting

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

_COLOURS = {
    "running": "cyan",
    "finished": "green",
    "done": "green",
    "ok": "green",
    "missed": "yellow",
    "preempted": "yellow",
    "interrupted": "yellow",
    "failed": "red",
    "lost": "red",
    "info": "cyan",
    "warning": "yellow",
    "error": "red",
    "critical": "red",
}


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    # Into a pipe or a file, an id must not be folded.
    width = None if is_terminal else 1000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def text(value: object, style: str = "") -> Text:
    from rich.text import Text

    if isinstance(value, Text):
        return value
    return Text("-" if value is None else formatting.printable(str(value)), style)


def coloured(word: str) -> Text:
    return text(word, _COLOURS.get(word, ""))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that begins with > is of a column aligned right. With none, there is no header."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, show_header=any(headings), header_style="bold")
    for heading in headings:
        justify: Any = "right" if heading.startswith(">") else "left"
        made.add_column(heading.removeprefix(">"), justify=justify, overflow="fold")
    for row in rows:
        made.add_row(*map(text, row))
    return made


def show(*parts: Any) -> None:
    """Prints each part, with an empty line between them and no padding at the ends of lines."""
    out = console()
    with out.capture() as captured:
        for position, part in enumerate(filter(None, parts)):
            if position:
                out.line()
            out.print(text(part) if isinstance(part, str) else part)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    print(json.dumps(formatting.json_ready(value), indent=indent), flush=True)


def warn(message: str) -> None:
    print(f"tpuobs: {formatting.printable(message)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def working(doing: str) -> Iterator[None]:
    with (
        console(stderr=True).status(text(doing))
        if sys.stderr.isatty()
        else contextlib.nullcontext()
    ):
        yield


def number(value: float | str | None) -> str | None:
    if isinstance(value, float | int):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e10 else f"{value:.4g}"
    return value


def percent(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.1%}"


def seconds(value: float | None) -> str | None:
    return None if value is None else formatting.duration(value)


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def command(*words: str, store: str | None) -> str:
    """A command to copy, with the --store that this one was given."""
    return shlex.join(["tpuobs", *words, *(["--store", store] if store else [])])


def loss(value: Any, name: str | None) -> str | None:
    """Names the series, unless it is plain `loss`."""
    return number(value) if value is None or name in (None, "loss") else f"{number(value)} ({name})"
