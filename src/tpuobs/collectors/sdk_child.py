"""The only process that loads libtpu's SDK. It reads metric names, and prints their rows.

The SDK can hang while holding the GIL, abort, and leak, so nothing else lives here.
"""

import importlib
import json
import os
import signal
import sys
from typing import Any

# Ends a stuck child whose parent is no longer there to kill it.
_ORPHAN_SECONDS = 120


def _rows(sdk: Any, name: str) -> list[str]:
    try:
        return [str(row) for row in sdk.get_metric(name).data()]
    except RuntimeError:  # how old releases say that there is no service
        return []


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever libtpu prints must not be taken for a reply
    package = importlib.import_module("libtpu.sdk")
    sdk = getattr(package, "tpumonitoring", None) or getattr(package, "monitoring", None)
    if sdk is None:
        sdk = importlib.import_module("libtpu.sdk.tpumonitoring")
    supported = list(sdk.list_supported_metrics())
    hello = {"metrics": supported, "old": not hasattr(package, "tpumonitoring")}
    print(json.dumps(hello), file=replies)
    for line in sys.stdin:
        signal.alarm(_ORPHAN_SECONDS)
        print(json.dumps({name: _rows(sdk, name) for name in json.loads(line)}), file=replies)
        signal.alarm(0)
    os._exit(0)  # libtpu 0.0.17 crashes in a normal exit


if __name__ == "__main__":
    main()
