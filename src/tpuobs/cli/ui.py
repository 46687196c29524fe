"""`tpuobs ui` and `tpuobs report`."""

from __future__ import annotations

import contextlib
import math
import re
import socket
from pathlib import Path
from typing import Annotated

import typer

from tpuobs.cli import output
from tpuobs.cli.options import RunArgument, StoreFlag, flag
from tpuobs.model import formatting, parsing
from tpuobs.model.errors import SettingError

_USUAL_PORT = 10430


def _token(typed: str) -> str:
    if not re.fullmatch(r"[\w.~-]{8,}", typed.strip(), re.ASCII):
        raise ValueError("expected 8 or more letters and digits, as from `openssl rand -hex 16`")
    return typed.strip()


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((host, _USUAL_PORT), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        raise SettingError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try another."
        ) from None


def ui(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 10430, if free.")
    ] = None,
    host: Annotated[str, flag("Default: 127.0.0.1. Any but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[str | None, flag("What visitors must give. Also TPUOBS_TOKEN.")] = None,
    store: StoreFlag = None,
) -> None:
    """Serve the dashboard."""
    import uvicorn

    from tpuobs.store import open_store
    from tpuobs.ui.server import create_app

    host, token = host.strip().strip("[]").lower(), parsing.setting("token", _token, token)
    if token is None and not parsing.is_loopback(host):
        raise SettingError(f"--host {host} can be reached by others. Set --token or TPUOBS_TOKEN.")
    opened, listening = open_store(store), _listen(host, port)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        create_app(opened, token), log_level="warning", timeout_graceful_shutdown=2
    )
    address = f"http://{f'[{host}]' if ':' in host else host}:{listening.getsockname()[1]}/"
    print(
        f"The runs in {opened.location} are at {address}{'?token=...' if token else ''}", flush=True
    )
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listening])


def report(
    run: RunArgument,
    out: Annotated[Path | None, flag("Default: <id>.html.", "-o", "--output", "--out")] = None,
    store: StoreFlag = None,
) -> None:
    """Write a run's dashboard as one HTML file."""
    from tpuobs.reading.listing import find_run
    from tpuobs.store import open_store
    from tpuobs.ui import page
    from tpuobs.ui.run_cache import RunCache

    with output.working("Reading the run"):
        opened = open_store(store)
        run_id = find_run(opened, run).id
        html = page.report(RunCache(opened, fresh_for=math.inf), run_id).encode()
    path = (out or Path(f"{run_id}.html")).expanduser()
    path.write_bytes(html)
    output.show(f"Wrote {path} ({formatting.size(len(html))}).")
