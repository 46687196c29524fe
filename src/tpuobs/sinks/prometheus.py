"""Serves /metrics, /healthz and a landing page."""

from __future__ import annotations

import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.utils import floatToGoString

from tpuobs.model.catalogue import Metric, Sample
from tpuobs.model.errors import SettingError
from tpuobs.model.formatting import encodable

_MOST_REQUESTS = 40
_LANDING_PAGE = b"""<!doctype html><title>tpuobs sidecar</title><h1>tpuobs sidecar</h1>
<p><a href="metrics">Metrics</a> &middot; <a href="healthz">Health</a></p>"""


class _Snapshot:
    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples = samples

    def collect(self) -> Iterator[Family]:
        families: dict[Metric, Family] = {}
        for metric, values, value, buckets in self._samples:
            if metric not in families:
                stem = metric.prometheus.removesuffix("_total")
                families[metric] = Family(stem, metric.help, metric.kind)
            add, name = families[metric].add_sample, metric.prometheus
            labels = {k: encodable(v) for k, v in zip(metric.labels, values, strict=True) if v}
            for bound, count in buckets:
                add(f"{name}_bucket", labels | {"le": floatToGoString(bound)}, count)  # type: ignore[no-untyped-call]
            if buckets:
                add(f"{name}_count", labels, buckets[-1][1])
            add(f"{name}_sum" if buckets else name, labels, value)
        return iter(sorted(families.values(), key=lambda family: family.name))


def render(samples: Iterable[Sample]) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Snapshot(samples))
    return generate_latest(registry)


def tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise SettingError(
            f"Cannot use the TLS certificate {certificate} ({error.strerror}). "
            "Give --tls-cert and --tls-key as PEM files."
        ) from None
    return context


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        path, status, kind = self.path.partition("?")[0], 200, "text/plain; charset=utf-8"
        if path == "/metrics":
            body, kind = render(self.server.scrape()), "text/plain; version=0.0.4; charset=utf-8"
        elif path == "/healthz":
            status, body = (200, b"ok\n") if self.server.is_healthy() else (503, b"stuck\n")
        elif path == "/":
            body, kind = _LANDING_PAGE, "text/html; charset=utf-8"
        else:
            status, body = 404, b"Not found. The metrics are at /metrics.\n"
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class MetricsServer(socketserver.ThreadingTCPServer):
    """Answers each request on a thread of its own, up to a fixed number at once.

    It serves from when it is made until `close`. It is not an HTTPServer, which looks up the host's
    name as it binds.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MOST_REQUESTS

    def __init__(
        self,
        listen: str,
        scrape: Callable[[], Iterable[Sample]],
        is_healthy: Callable[[], bool],
        tls: ssl.SSLContext | None,
    ) -> None:
        host, _, port = listen.rpartition(":")
        self.address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        super().__init__((host.strip("[]"), int(port)), _Handler)
        self.scrape, self.is_healthy = scrape, is_healthy
        self._tls = tls
        self._slots = threading.Semaphore(_MOST_REQUESTS)
        threading.Thread(target=self.serve_forever, name="metrics", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(_Handler.timeout)
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as peer:
                super().finish_request(peer, client_address)
        except OSError:
            pass  # the client went away, or does not speak TLS
        finally:
            self._slots.release()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
