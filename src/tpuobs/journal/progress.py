"""How much of a journal a destination has. The sidecar writes it; a closing run reads it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tpuobs.journal.follower import Cursor
from tpuobs.model import layout

_FOLDER = f"{layout.PRIVATE}/sent"


def store_key(store: str) -> str:
    return f"store-{layout.short_hash(store)}"


def profiles_key(store: str) -> str:
    """Traces go by themselves, so that a long upload holds up no heartbeat."""
    return f"profiles-{layout.short_hash(store)}"


def destination_keys(folder: Path, store: str | None, exports: Iterable[str]) -> list[str]:
    """The destinations that are sent to. Prometheus comes and reads instead."""
    keys = [name for name in exports if name != "prometheus"]
    if store and store != str(folder):
        keys += [store_key(store), profiles_key(store)]
    return keys


@dataclass
class Progress:
    cursor: Cursor = field(default_factory=Cursor)
    # The end of a batch that may have arrived. It is sent again as it was, with the same ids.
    sending: Cursor | None = None
    done: bool = False  # the writer has closed, and everything is there
    error: str | None = None


def load(run_folder: Path, destination: str, writer: str) -> Progress:
    try:
        stored = json.loads((run_folder / _FOLDER / f"{destination}.{writer}").read_bytes())
        sending = stored["sending"] and Cursor.from_json(stored["sending"])
        return Progress(
            Cursor.from_json(stored["cursor"]), sending, stored["done"], stored["error"]
        )
    except (OSError, ValueError, LookupError, TypeError):
        return Progress()  # sending again is harmless


def save(run_folder: Path, destination: str, writer: str, progress: Progress) -> None:
    stored = vars(progress) | {
        "cursor": progress.cursor.to_json(),
        "sending": progress.sending and progress.sending.to_json(),
    }
    path = layout.make_folder(run_folder / _FOLDER) / f"{destination}.{writer}"
    layout.replace_file(path, json.dumps(stored).encode())


def known_destinations(run_folder: Path, writer: str) -> list[str]:
    """Those that any sidecar has begun on, whether the run or the sidecar's flags named them."""
    return sorted(path.stem for path in (run_folder / _FOLDER).glob(f"*.{writer}"))


def receipt_path(store: str, trace: Path) -> Path:
    """The file that says where in that store a trace went."""
    run_folder, capture = trace.parents[3], trace.parent.name
    name = layout.short_hash(store) + layout.short_hash(f"{capture}/{trace.name}")
    return run_folder / layout.PRIVATE / "uploaded" / name
