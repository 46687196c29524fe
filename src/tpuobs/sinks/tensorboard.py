"""Writes TensorBoard event files beside the profiles, in the run's folder or in a store."""

from __future__ import annotations

import json
import math
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event

from tpuobs.journal.follower import Batch, Cursor
from tpuobs.model import catalogue, layout
from tpuobs.model.formatting import encodable
from tpuobs.model.records import Card
from tpuobs.model.sidecar_options import Options
from tpuobs.sinks.base import Shipment, Stream, StreamSink, Transfer
from tpuobs.store import store_at
from tpuobs.store.base import Store

_STRING_TENSOR = 7


class Append(NamedTuple):
    shipment: Shipment
    path: str  # within the run
    content: bytes


class Upload(NamedTuple):
    shipment: Shipment
    path: str


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _record(event: Any) -> bytes:
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _events(batch: Batch, with_user_values: bool) -> Iterator[Any]:
    for table in batch.tables.values():
        tags = [
            (position, encodable(str(column)))
            for position, column in enumerate(table.columns, 2)
            if column.name not in catalogue.LEDGER
            and (with_user_values or column.name in catalogue.BY_JOURNAL_NAME)
        ]
        if not tags:
            continue
        for row in table.rows():
            if not math.isnan(row[0]):
                event = Event(wall_time=row[1], step=int(row[0]))
                add = event.summary.value.add
                for position, tag in tags:
                    add(tag=tag, simple_value=row[position])
                yield event
    for note in batch.notes:
        if note["kind"] == "config" and with_user_values:
            event = Event(wall_time=note["time"])
            text = "".join(
                f"    {line}\n" for line in json.dumps(note["values"], indent=1).splitlines()
            )
            value = event.summary.value.add(tag="config")
            value.metadata.plugin_data.plugin_name = "text"
            value.tensor.dtype = _STRING_TENSOR
            value.tensor.string_val.append(text.encode())  # indented, so that it is not markup
            yield event


class TensorBoard(StreamSink[Append | Upload]):
    """Writes one event file for each of a trainer's segments, on its route's thread.

    A file never keeps a torn record, and a batch that is sent again is not appended twice. For a
    store, the file grows in the run's private folder and is uploaded whole.
    """

    def __init__(self, store: Store | None, all_ranks: bool) -> None:
        self._store, self._all_ranks = store, all_ranks

    def interval(self, card: Card) -> float:
        return 25.0 if self._store else 2.0

    def begin(self, shipment: Shipment) -> Transfer:
        if self._store is None:
            return super().begin(shipment)
        return _StoredStream(self, shipment, self._store)

    def encode(self, shipment: Shipment, batch: Batch) -> list[Append | Upload]:
        card = shipment.card
        if card.role != "trainer" or (batch.skipped and not (batch.tables or batch.notes)):
            return []
        events = sorted(_events(batch, self._all_ranks or card.rank == 0), key=lambda e: e.step)
        path = _event_file(card, batch.start.segment)
        requests: list[Append | Upload] = [Append(shipment, path, b"".join(map(_record, events)))]
        return [*requests, Upload(shipment, path)] if self._store else requests

    def send(self, request: Append | Upload) -> None:
        shipment = request.shipment
        file = (_staging(shipment) if self._store else shipment.folder) / request.path
        if isinstance(request, Append):
            _append(file, request.content, shipment.card)
        elif self._store:
            self._store.write(f"{shipment.card.run}/{request.path}", file.read_bytes())


class _StoredStream(Stream[Append | Upload]):
    """Also clears away a staged file once it is complete, and looks for lost ones in the store."""

    def __init__(self, sink: TensorBoard, shipment: Shipment, store: Store) -> None:
        super().__init__(sink, shipment)
        self._store = store

    def advance(self, hurry: bool) -> bool:
        state = self.shipment.state
        segment = state.cursor.segment
        if state.cursor == Cursor(segment) and state.sending is None:  # perhaps after a rewind
            shutil.rmtree(_staging(self.shipment), ignore_errors=True)
        more = super().advance(hurry)
        if state.done or state.cursor.segment > segment:
            shutil.rmtree(_staging(self.shipment), ignore_errors=True)
        return more

    def audit(self, by_content: bool) -> bool:
        """No copy of a finished file is kept here, so only its presence can be checked."""
        card, cursor = self.shipment.card, self.shipment.state.cursor
        if card.role != "trainer" or cursor == Cursor():
            return True
        found = self._store.written(f"{card.run}/{_event_files(card)}")
        stored = {entry.path for entry in found if entry.size}
        sealed = layout.sealed_numbers(self.shipment.folder, card.writer)
        sent = [number for number in sealed if number < cursor.segment]
        if cursor != Cursor(cursor.segment):
            sent.append(cursor.segment)
        for number in sent:
            if f"{card.run}/{_event_file(card, number)}" not in stored:
                self.rewind(number)
                return False
        return True


def _event_files(card: Card) -> str:
    """What the paths of a writer's event files begin with, within the run."""
    # TensorBoard reads a folder's files in order of name, and never goes back to one.
    name = f"events.out.tfevents.{int(card.opened):010d}.{card.writer}."
    return name if card.rank == 0 else f"rank-{card.rank}/{name}"


def _event_file(card: Card, segment: int) -> str:
    return f"{_event_files(card)}{segment:06d}"


def _staging(shipment: Shipment) -> Path:
    """Each store has its own cursor, and so its own copy of the file that is growing."""
    return shipment.folder / layout.PRIVATE / f"{shipment.key}.{shipment.card.writer}"


def _append(file: Path, content: bytes, card: Card) -> None:
    layout.make_folder(file.parent)
    with open(layout.open_shared(file, os.O_RDWR), "r+b") as out:
        # TensorBoard stops at a torn record, such as a killed sidecar leaves.
        existing, whole = out.read(), 0
        while whole + 8 <= len(existing):
            end = whole + 16 + struct.unpack_from("<Q", existing, whole)[0]
            if end > len(existing):
                break
            whole = end
        out.seek(whole)
        out.truncate()
        if not whole:
            out.write(_record(Event(wall_time=card.opened, file_version="brain.Event:2")))
        if not existing[:whole].endswith(content):  # else this batch is being sent again
            out.write(content)


def create(store: str | None, options: Options) -> TensorBoard:
    return TensorBoard(store_at(store) if store else None, options.all_ranks)
