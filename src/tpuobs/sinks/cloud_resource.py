"""Where this sidecar runs, as Cloud Logging and OpenTelemetry each name it."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class CloudResource:
    zone: str | None = None
    instance_id: str | None = None
    cluster: str | None = None
    cluster_location: str | None = None
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    node: str | None = None


def find_place(instance: dict[str, Any]) -> CloudResource:
    """`instance` is the metadata server's answer, or {} where it was not asked."""
    attributes, variable = instance.get("attributes", {}), os.environ.get
    namespace = pod = container = None
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        mounted = _NAMESPACE_FILE.read_text().strip() if _NAMESPACE_FILE.exists() else None
        namespace = variable("POD_NAMESPACE") or mounted or "default"
        pod = variable("POD_NAME") or socket.gethostname()
        container = variable("CONTAINER_NAME") or "tpuobs"
    return CloudResource(
        zone=instance.get("zone", "").rpartition("/")[2] or None,
        instance_id=str(instance["id"]) if "id" in instance else None,
        cluster=attributes.get("cluster-name"),
        cluster_location=attributes.get("cluster-location"),
        namespace=namespace,
        pod=pod,
        container=container,
        node=variable("NODE_NAME"),
    )
