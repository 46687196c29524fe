"""The queue between the user's threads and the writer thread."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any

from tpuobs.model import limits, spelling
from tpuobs.recording.faults import Faults

# An item is a tuple: its kind, its cost in bytes, and then, by kind:
LOG = 0  # names, numbers, pending arrays, step, labels, time, thread
STEP_ENTER = 1  # step, time, thread
STEP_LEAVE = 2  # step, time, thread, whether the block ended without an exception
PHASE_ENTER = 3  # name, time, thread
PHASE_LEAVE = 4  # name, time, thread
SPAN = 5  # name, start, end, thread
NOTE = 6  # note
READINGS = 7  # values by column, time
RENUMBER = 8  # nothing: the steps so far were not the loop's
FLUSH = 9  # an Event to set once all before it is written
NUMBERS = 10  # a dict of plain numbers, step, time, thread

ITEM_BYTES = 256
VALUE_BYTES = 48
ARRAY_BYTES = 1024

_HURRY_BYTES = limits.QUEUE_BYTES // 16

Item = tuple[Any, ...]


class Inbox:
    def __init__(self, faults: Faults) -> None:
        self.items: deque[Item] = deque()
        self.size = 0
        self.wake = threading.Event()
        self._faults = faults

    def put(self, item: Item) -> bool:
        if self.size > _HURRY_BYTES and not self._has_room(item):
            return False
        self.size += item[1]
        self.items.append(item)
        return True

    def _has_room(self, item: Item) -> bool:
        if not self.wake.is_set():
            self.wake.set()
        if self.size + item[1] <= limits.QUEUE_BYTES:
            if self.size > limits.QUEUE_BYTES // 2:
                time.sleep(0)  # lets the writer have the GIL; waits for nothing else
            return True
        self._faults.drop(
            "queue_full",
            f"the {spelling.size(limits.QUEUE_BYTES)} queue is full, so values are being dropped. "
            "The journal's disk is too slow, or the device has stopped.",
            _values_in(item),
        )
        return False


def _values_in(item: Item) -> int:
    if item[0] == LOG:
        return len(item[2]) + len(item[4] or ())
    return len(item[2]) if item[0] == NUMBERS else 1
