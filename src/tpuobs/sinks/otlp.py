"""Sends values as OTLP metrics with their own timestamps, and events as OTLP logs."""

from __future__ import annotations

import json
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs_service
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
from opentelemetry.sdk.resources import OTELResourceDetector

from tpuobs.journal.follower import Batch
from tpuobs.model import catalogue, chips, metadata, parsing
from tpuobs.model.formatting import encodable
from tpuobs.model.records import Card, Column, Table
from tpuobs.model.sidecar_options import Options
from tpuobs.model.version import __version__
from tpuobs.sinks.base import Shipment, StreamSink
from tpuobs.sinks.cloud_resource import find_place
from tpuobs.sinks.otlp_transport import RejectedError, Transport

log = logging.getLogger(__name__)

# Receivers take 4 MiB a message by default.
_LARGEST_MESSAGE = 2 << 20
_POINTS_AT_A_TIME = 256
_SEVERITIES = {"info": 9, "warning": 13, "error": 17, "critical": 21}
_VALID_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_./-]{0,254}")
_DELTA, _CUMULATIVE = 1, 2


class Message(NamedTuple):
    signal: str
    content: bytes
    records: int


def _set_attributes(attributes: Any, values: Mapping[str, object]) -> None:
    for key, value in values.items():
        if type(value) is int and abs(value) < 2**63:
            attributes.add(key=encodable(key)).value.int_value = value
        elif type(value) is float:
            attributes.add(key=encodable(key)).value.double_value = value
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value)
            attributes.add(key=encodable(key)).value.string_value = encodable(text)


def _nanoseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e6) * 1000)


class Otlp(StreamSink[Message]):
    """Holds a transport for each signal, which only its route's thread uses.

    A message is either accepted, counted in `rejected`, or raised as an error and sent again.
    """

    def __init__(self) -> None:
        self._transports = {signal: Transport(signal) for signal in ("metrics", "logs")}
        self._disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
        typed = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip() or 5000
        self._interval = parsing.parse("OTEL_METRIC_EXPORT_INTERVAL", parsing.amount, typed) / 1000
        self._place = find_place(metadata.instance() if chips.local_chips() else {})
        self._from_variables = dict(OTELResourceDetector().detect().attributes)

    def interval(self, card: Card) -> float:
        return self._interval

    def _resource(self, card: Card) -> dict[str, object]:
        location = self._place
        platform = "gcp_kubernetes_engine" if location.cluster else "gcp_compute_engine"
        return {
            "service.name": card.name,
            "service.instance.id": f"{card.run}/{card.rank}",
            "host.name": card.host,
            "host.id": location.instance_id,
            "process.pid": card.pid,
            "cloud.provider": location.instance_id and "gcp",
            "cloud.platform": location.instance_id and platform,
            "cloud.availability_zone": location.zone,
            "k8s.cluster.name": location.cluster,
            "k8s.namespace.name": location.namespace,
            "k8s.pod.name": location.pod,
            "k8s.node.name": location.node,
            "tpuobs.run.id": card.run,
            "tpuobs.run.group": card.group,
            "tpuobs.rank": card.rank,
        } | self._from_variables

    def encode(self, shipment: Shipment, batch: Batch) -> list[Message]:
        if self._disabled:
            return []
        return [*self._metrics(shipment.card, batch), *self._logs(shipment.card, batch)]

    def _metrics(self, card: Card, batch: Batch) -> Iterator[Message]:
        request, scope, size, points = None, None, 0, 0
        for table in batch.tables.values():
            for start in range(0, len(table), _POINTS_AT_A_TIME):
                rows = table.slice(start, start + _POINTS_AT_A_TIME)
                times = [_nanoseconds(time) for time in rows.cells[1 :: rows.width]]
                # The step is a series too, since it must never be an attribute.
                has_steps = Column(catalogue.STEPS) in table.columns
                for position in ([0] if has_steps else []) + [*range(2, table.width)]:
                    if request is None or scope is None:
                        request = metrics_service.ExportMetricsServiceRequest()
                        scope = self._scope(request.resource_metrics.add(), "scope_metrics", card)
                    metric = scope.metrics.add()
                    points += _fill_metric(metric, rows, position, times)
                    size += metric.ByteSize()
                    if size >= _LARGEST_MESSAGE:
                        yield Message("metrics", request.SerializeToString(), points)
                        request, size, points = None, 0, 0
        if request is not None:
            yield Message("metrics", request.SerializeToString(), points)

    def _logs(self, card: Card, batch: Batch) -> Iterator[Message]:
        events = [note for note in batch.notes if note["kind"] == "event"]
        while events:
            request, size = logs_service.ExportLogsServiceRequest(), 0
            scope = self._scope(request.resource_logs.add(), "scope_logs", card)
            for note in events:
                record = scope.log_records.add(time_unix_nano=_nanoseconds(note["time"]))
                record.severity_number = _SEVERITIES.get(note["severity"], 0)
                record.severity_text = note["severity"].upper()
                record.body.string_value = encodable(
                    str(note["fields"].get("message") or note["name"])
                )
                own = {"event.name": note["name"], "tpuobs.step": note["step"]}
                _set_attributes(record.attributes, note["fields"] | own)
                size += record.ByteSize()
                if size >= _LARGEST_MESSAGE:
                    break
            del events[: len(scope.log_records)]
            yield Message("logs", request.SerializeToString(), len(scope.log_records))

    def _scope(self, holder: Any, field: str, card: Card) -> Any:
        _set_attributes(holder.resource.attributes, self._resource(card))
        return getattr(holder, field).add(scope={"name": "tpuobs", "version": __version__})

    def probe(self) -> None:
        self.send(Message("metrics", b"", 0))

    def send(self, request: Message) -> None:
        try:
            reply = self._transports[request.signal].send(request.content)
            if request.signal == "metrics":
                outcome = metrics_service.ExportMetricsServiceResponse.FromString(
                    reply
                ).partial_success
                rejected, why = outcome.rejected_data_points, outcome.error_message
            else:
                outcome = logs_service.ExportLogsServiceResponse.FromString(reply).partial_success
                rejected, why = outcome.rejected_log_records, outcome.error_message
        except RejectedError as error:
            rejected, why = request.records, str(error)
        except DecodeError:  # accepted, by a receiver that answers in some other form
            return
        if rejected:
            self.rejected += rejected
            log.warning("otlp rejected %d records: %s", rejected, why)


def _fill_metric(metric: Any, rows: Table, position: int, times: list[int]) -> int:
    """Position 0 is the step. Returns the number of points."""
    name, labels = rows.columns[position - 2] if position else Column("")
    own = catalogue.BY_JOURNAL_NAME.get(name) if position else catalogue.RUN_STEP
    attributes, values = dict(labels), list(rows.cells[position :: rows.width])
    points, starts = metric.gauge.data_points, None
    if own:
        metric.name, metric.unit, metric.description = own.prometheus, own.unit, own.help
        values = [value * own.scale for value in values]
    elif _VALID_NAME.fullmatch(name) and not name.startswith("tpuobs_"):
        metric.name = name
    else:
        metric.name, attributes["name"] = catalogue.RUN_VALUE.prometheus, name
    if own and own.kind == "counter":
        is_delta = own in (catalogue.RUN_STEPS, catalogue.RUN_PHASE_SECONDS)
        metric.sum.is_monotonic, points = True, metric.sum.data_points
        metric.sum.aggregation_temporality = _DELTA if is_delta else _CUMULATIVE
        starts = _row_starts(rows) if is_delta else None
    for index, (time, value) in enumerate(zip(times, values, strict=True)):
        if position or not math.isnan(value):
            point = points.add(time_unix_nano=time, as_double=value)
            if attributes:
                _set_attributes(point.attributes, attributes)
            if starts:
                point.start_time_unix_nano = starts[index]
    return len(points)


def _row_starts(rows: Table) -> list[int]:
    """A row's phases add up to the time since the row before."""
    phases = [at for at, c in enumerate(rows.columns, 2) if c.name == catalogue.PHASE_SECONDS]
    return [_nanoseconds(row[1] - sum(row[at] for at in phases)) for row in rows.rows()]


def create(target: None, options: Options) -> Otlp:
    return Otlp()
