"""An OTLP receiver for both transports, which takes 4 MiB a message as the Collector does."""

import gzip
import http.server
import threading

import grpc
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics

from standins.cloud_logging import CODES, serve
from standins.faults import Faults

_LARGEST = 4 << 20
_REQUESTS = {"metrics": metrics.ExportMetricsServiceRequest, "logs": logs.ExportLogsServiceRequest}
_STATUS = {"down": 503, "quota": 429, "denied": 403, "lost": 502}


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


class Otlp:
    def __init__(self, seed=0):
        self.faults = Faults(seed)
        self.received = {"metrics": [], "logs": []}
        self.headers = {}
        self.rejects_points = 0

    def __enter__(self):
        def service(signal):
            name = f"opentelemetry.proto.collector.{signal}.v1.{signal.title()}Service"
            return name, {"Export": lambda raw, context: self._export(signal, raw, context)}

        self._grpc, address = serve(dict(map(service, _REQUESTS)), _LARGEST)
        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.receiver, self._http.handle_error = self, lambda *_: None
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        self._urls = {
            "grpc": f"http://{address}",
            "http/protobuf": f"http://127.0.0.1:{self._http.server_port}/",
        }
        return self

    def __exit__(self, *_):
        self.faults.closing.set()
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()

    def variables(self, protocol="grpc"):
        endpoint = self._urls[protocol]
        return {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}

    def take(self, signal, raw):
        self.received[signal].append(_REQUESTS[signal].FromString(raw))
        reply = metrics.ExportMetricsServiceResponse()
        if signal == "metrics" and self.rejects_points:
            reply.partial_success.rejected_data_points = self.rejects_points
        return reply.SerializeToString()

    def _export(self, signal, raw, context):
        fault, self.headers = self.faults.next(), dict(context.invocation_metadata())
        if fault in CODES:
            context.abort(CODES[fault], "the stand-in refused")
        reply = self.take(signal, raw)
        if fault == "lost":
            context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
        return reply

    def points(self, name):
        return [
            point
            for request in list(self.received["metrics"])
            for metric in request.resource_metrics[0].scope_metrics[0].metrics
            if metric.name == name
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        ]

    def log_records(self):
        requests = list(self.received["logs"])
        return [
            r for request in requests for r in request.resource_logs[0].scope_logs[0].log_records
        ]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, signal = self.server.receiver, self.path.removeprefix("/v1/")
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        raw = gzip.decompress(raw) if self.headers["Content-Encoding"] == "gzip" else raw
        fault = receiver.faults.next()
        receiver.headers = {name.lower(): value for name, value in self.headers.items()}
        status = (
            404
            if signal not in _REQUESTS
            else 413
            if len(raw) > _LARGEST
            else _STATUS.get(fault, 200)
        )
        reply = receiver.take(signal, raw) if status == 200 or fault == "lost" else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass
