"""Asks Compute Engine's metadata server about this machine, briefly."""

from __future__ import annotations

import json
import os
import threading
from typing import Any

# The address rather than the name: a DNS look-up has no deadline.
_DEFAULT_HOST = "169.254.169.254"


def instance(deadline: float = 1.0) -> dict[str, Any]:
    """The `instance` tree, or {} if it cannot be had within `deadline` seconds."""
    answer: dict[str, Any] = {}

    def ask() -> None:
        import http.client

        host = os.environ.get("GCE_METADATA_HOST", "").strip() or _DEFAULT_HOST
        try:
            connection = http.client.HTTPConnection(host, timeout=deadline)
            path = "/computeMetadata/v1/instance/?recursive=true"
            connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
            with connection.getresponse() as reply:
                if reply.status == 200:
                    answer.update(json.loads(reply.read(4 << 20)))
            connection.close()
        except (OSError, ValueError, TypeError, http.client.HTTPException):
            pass  # not on Google Cloud, which callers expect

    asker = threading.Thread(target=ask, name="tpuobs-metadata", daemon=True)
    asker.start()
    asker.join(deadline)
    return dict(answer)
