"""Sends OTLP messages over HTTP or gRPC, as the standard OTEL_* variables say.

The SDK's exporters report only success or failure. Delivery needs to know whether an error will
pass, and how many records a reply rejected.
"""

from __future__ import annotations

import gzip
import os
import re
import zlib
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tpuobs.model import imports, parsing, redact
from tpuobs.model.errors import DeliveryError
from tpuobs.sinks import http_post

_RETRYABLE_HTTP = (408, 429, 500, 502, 503, 504)
_LASTING_GRPC = ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "NOT_FOUND")
# A proxy may answer 200 with its login page, and no redirect.
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_ADVICE = "Check OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL and _HEADERS."


class RejectedError(Exception):
    """The receiver will never take this message."""


class Transport:
    """For one signal: `metrics` or `logs`."""

    def __init__(self, signal: str) -> None:
        self._signal = signal
        self._is_grpc = self._variable("PROTOCOL").lower() == "grpc"
        if self._variable("PROTOCOL").lower() not in ("", "grpc", "http", "http/protobuf"):
            message = "OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf."
            raise DeliveryError(message, retryable=False)
        pairs = (item.partition("=") for item in self._variable("HEADERS").split(","))
        self._headers = {unquote(k).strip().lower(): unquote(v).strip() for k, _, v in pairs if v}
        self._compression = self._variable("COMPRESSION").lower()
        # In seconds, as the Python SDK reads it.
        typed = self._variable("TIMEOUT") or "10"
        self._timeout = min(
            parsing.parse("OTEL_EXPORTER_OTLP_TIMEOUT", parsing.duration, typed), 60
        )
        general = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT", "").strip()
        own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT", "").strip()
        if self._is_grpc:
            self._url = own or general or "http://localhost:4317"
            self._open_channel()
        else:
            self._url = own or f"{(general or 'http://localhost:4318').rstrip('/')}/v1/{signal}"
            self._url = self._url if "://" in self._url else f"http://{self._url}"
            self._tls = http_post.Tls(
                authority=self._variable("CERTIFICATE") or None,
                certificate=self._variable("CLIENT_CERTIFICATE") or None,
                key=self._variable("CLIENT_KEY") or None,
            )
        self._shown = redact.mask_text(self._url)

    def _variable(self, name: str) -> str:
        own = os.environ.get(f"OTEL_EXPORTER_OTLP_{self._signal.upper()}_{name}")
        return (own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()

    def _open_channel(self) -> None:
        with imports.IN_TURN:
            import grpc

        parts = urlsplit(self._url if "://" in self._url else f"//{self._url}")
        compressions = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
        options = ([("grpc.max_reconnect_backoff_ms", 5000)], compressions.get(self._compression))
        if parts.scheme == "http" or (
            not parts.scheme and self._variable("INSECURE").lower() == "true"
        ):
            channel = grpc.insecure_channel(parts.netloc, *options)
        else:
            paths = map(self._variable, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
            pems = [Path(path).read_bytes() if path else None for path in paths]
            channel = grpc.secure_channel(
                parts.netloc, grpc.ssl_channel_credentials(*pems), *options
            )
        service = f"opentelemetry.proto.collector.{self._signal}.v1.{self._signal.title()}Service"
        self._export = channel.unary_unary(f"/{service}/Export")

    def send(self, message: bytes) -> bytes:
        """Returns the encoded reply."""
        return self._call(message) if self._is_grpc else self._post(message)

    def _call(self, message: bytes) -> bytes:
        import grpc

        try:
            return bytes(self._export(message, self._timeout, tuple(self._headers.items())))
        except grpc.RpcError as error:
            code = error.code().name
        if code == "INVALID_ARGUMENT":
            raise RejectedError(code)
        retryable = code not in _LASTING_GRPC
        raise DeliveryError(f"{self._shown} answered {code}. {_ADVICE}", retryable=retryable)

    def _post(self, message: bytes) -> bytes:
        headers = self._headers | {"content-type": "application/x-protobuf"}
        if self._compression in ("gzip", "deflate"):
            message = (
                gzip.compress(message, 1)
                if self._compression == "gzip"
                else zlib.compress(message, 1)
            )
            headers["content-encoding"] = self._compression
        try:
            reply = http_post.post(self._url, message, headers, self._timeout, self._tls)
        except http_post.UnreachableError as error:
            raise DeliveryError(f"{self._shown} could not be reached ({error}).") from None
        if reply.is_success and not _WEB_PAGE.match(reply.content):
            return reply.content
        if reply.status in (400, 413):
            raise RejectedError(f"HTTP {reply.status}")
        answer = f"HTTP {reply.status}"
        if reply.is_redirect:
            answer += ", a redirect, which is not followed"
        elif reply.is_success:
            answer = "with a web page, so it is no OTLP receiver or it wants a login"
        pause = reply.headers.get("Retry-After", "")
        raise DeliveryError(
            f"{self._shown} answered {answer}. {_ADVICE}",
            retryable=reply.status in _RETRYABLE_HTTP,
            retry_after=float(pause) if pause.isascii() and pause.isdigit() else 0.0,
        )
