"""The sidecar as a run starts it: `python -m tpuobs.sidecar DIR RUN LINGER`."""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

from tpuobs.journal.locks import Lock
from tpuobs.model import layout, limits

_LOCK_LOOK_SECONDS = 0.5


class _CappedLog(logging.StreamHandler):  # type: ignore[type-arg]
    """Our stderr is a file in the run's folder."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.fstat(2).st_size > limits.MIB:
            os.ftruncate(2, 0)
        super().emit(record)


def _stop_when_removed(lock: Lock) -> None:
    """The trainer then starts another sidecar, and the two would send everything twice."""
    while not lock.was_removed:
        time.sleep(_LOCK_LOOK_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    folder, run, linger = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
    lock = Lock(folder / run / layout.lock_path("sidecar"))
    # Every process of a run on this host starts one. The first stays.
    if not ((folder / run).exists() and lock.acquire()):
        return
    from tpuobs.model.sidecar_options import Options
    from tpuobs.sidecar.service import Sidecar

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[_CappedLog()])
    logging.getLogger("tpuobs").setLevel(logging.INFO)
    threading.Thread(target=_stop_when_removed, args=(lock,), name="lock", daemon=True).start()
    Sidecar(Options(folder, run=run, linger=linger, exit_when_done=True).with_tuning()).run()
    os._exit(0)  # a thread may still be waiting on a destination that is down


if __name__ == "__main__":
    main()
