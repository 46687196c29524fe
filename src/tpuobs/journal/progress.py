"""How much of a journal a destination has. The sidecar writes it; a closing run reads it."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tpuobs.journal.follower import Cursor
from tpuobs.model import layout
from tpuobs.model.records import Card

_FOLDER = f"{layout.PRIVATE}/sent"
# It grows a byte each time that `sync` asks for a live run to be sent at once.
_ASKS = f"{_FOLDER}/asks"


def key(sink: str, target: str | None = None) -> str:
    """Names a destination's cursors. The target is a store, or a project."""
    return f"{sink}-{layout.short_hash(target)}" if target else sink


def sink_of(destination: str) -> str:
    return re.sub(r"-[0-9a-f]{8}$", "", destination)


def awaited(run_folder: Path, card: Card) -> list[str]:
    """The destinations that the writer named, and those that any sidecar has begun on."""
    begun = _begun(run_folder, card.writer)
    # Prometheus comes and reads, and nobody may ever be there to print.
    keys = {name for name in card.export if name not in ("prometheus", "stdout", "cloud-logging")}
    # Where the run names no project, a sidecar's flag may have.
    if "cloud-logging" in card.export and (
        card.project or "cloud-logging" not in map(sink_of, begun)
    ):
        keys.add(key("cloud-logging", card.project))
    if card.store and card.store != str(run_folder.parent):
        keys |= {key(sink, card.store) for sink in {"store", "profiles"} | keys & {"tensorboard"}}
    return sorted(keys.union(begun))


@dataclass
class Progress:
    cursor: Cursor = field(default_factory=Cursor)
    # The end of a batch that may have arrived. It is sent again as it was, with the same ids.
    sending: Cursor | None = None
    done: bool = False  # the writer has closed, and everything is there
    error: str | None = None
    answered: int = 0  # everything written before that many asks is there
    skipped: int = 0  # segments that had been freed before sending began


def load(run_folder: Path, destination: str, writer: str) -> Progress:
    try:
        stored = json.loads((run_folder / _FOLDER / destination / writer).read_bytes())
        sending = stored["sending"] and Cursor.from_json(stored["sending"])
        return Progress(
            **stored | {"cursor": Cursor.from_json(stored["cursor"]), "sending": sending}
        )
    except (OSError, ValueError, LookupError, TypeError):
        return Progress()  # sending again is harmless


def save(run_folder: Path, destination: str, writer: str, progress: Progress) -> None:
    stored = vars(progress) | {
        "cursor": progress.cursor.to_json(),
        "sending": progress.sending and progress.sending.to_json(),
    }
    path = layout.make_folder(run_folder / _FOLDER / destination) / writer
    layout.replace_file(path, json.dumps(stored).encode())


def _begun(run_folder: Path, writer: str) -> list[str]:
    return [path.parent.name for path in (run_folder / _FOLDER).glob(f"*/{writer}")]


def beginning(run_folder: Path, writer: str) -> Progress:
    """For a destination that has nothing yet."""
    cursors = [load(run_folder, other, writer).cursor for other in _begun(run_folder, writer)]
    sealed = range(max((cursor.segment for cursor in cursors), default=0))
    gone = sum(not (run_folder / layout.sealed_path(writer, n)).exists() for n in sealed)
    return Progress(skipped=gone)


def ask(run_folder: Path) -> int:
    """Tells whoever is sending the run to hurry. Returns the `answered` to wait for."""
    layout.make_folder(run_folder / _FOLDER)
    with open(layout.open_shared(run_folder / _ASKS, os.O_WRONLY | os.O_APPEND), "ab") as file:
        file.write(b".")
    return asks(run_folder)


def asks(run_folder: Path) -> int:
    try:
        return (run_folder / _ASKS).stat().st_size
    except OSError:
        return 0


def receipt_path(store: str, trace: Path) -> Path:
    """The file that says where in that store a trace went."""
    run_folder, capture = trace.parents[3], trace.parent.name
    name = layout.short_hash(store) + layout.short_hash(f"{capture}/{trace.name}")
    return run_folder / layout.PRIVATE / "uploaded" / name
