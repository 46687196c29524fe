"""The two ends of an observed call: stamping it as it is sent, and timing it as it runs.

Wrappers are pickled to Ray's workers, so they reach this process's state through functions.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import struct
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from tpuobs.ray._call_stats import call_stats, gather_into_runs

STAMP = "_tpuobs_sent"

_STAMP_FORMAT = struct.Struct("<dd")  # when it was sent, and how many calls it stands for
# An extra argument costs Ray a fifth of an empty call, so past this rate calls are sampled.
_BURST, _STAMPS_PER_SECOND, _SAMPLE_EVERY = 250.0, 10.0, 31
_REMEMBERED_CALLS = 20_000

_inside: contextvars.ContextVar[bool] = contextvars.ContextVar("inside", default=False)
_methods_by_result: OrderedDict[bytes, str] = OrderedDict()


class _Sampler:
    """Chooses which of one method's calls are stamped, and how many calls each stands for.

    Calling threads share it without a lock, since a race only stamps a call more or less.
    """

    def __init__(self) -> None:
        self._allowance, self._at, self._calls = _BURST, 0.0, itertools.count(1)

    def weight(self, now: float) -> int:
        if now > self._at + 1 / _STAMPS_PER_SECOND:
            refill = (now - self._at) * _STAMPS_PER_SECOND
            self._allowance, self._at = min(self._allowance + refill, _BURST), now
        if self._allowance >= 1:
            self._allowance -= 1
            return 1
        return 0 if next(self._calls) % _SAMPLE_EVERY else _SAMPLE_EVERY


_samplers: dict[str, _Sampler] = {}


def stamping(method: str, invoke: Callable[..., Any]) -> Callable[..., Any]:
    """As a Ray invocation decorator, this runs in the caller for each `.remote()`."""

    def invoke_stamped(args: Any, kwargs: Any) -> Any:
        if method not in _samplers:
            _samplers[method] = _Sampler()
            _time_waits()
            gather_into_runs()
        now = time.time()
        weight = _samplers[method].weight(now)
        if weight:
            kwargs = {**(kwargs or {}), STAMP: _STAMP_FORMAT.pack(now, weight)}
        result = invoke(args, kwargs)
        if hasattr(result, "binary"):  # the id, since holding the reference would pin the object
            _methods_by_result[result.binary()] = method
            if len(_methods_by_result) > _REMEMBERED_CALLS:
                _methods_by_result.popitem(last=False)
        return result

    return invoke_stamped


@functools.cache
def _time_waits() -> None:
    """Wraps what every `ray.get` in this process calls, however it was imported."""
    worker = sys.modules["ray._private.worker"].global_worker
    get_objects = worker.get_objects

    def timed(references: Any, *arguments: Any, **keywords: Any) -> Any:
        began = time.perf_counter()
        try:
            return get_objects(references, *arguments, **keywords)
        finally:
            methods = set()
            for each in references:
                if hasattr(each, "binary") and (method := _methods_by_result.get(each.binary())):
                    methods.add(method)
            for method in methods:
                call_stats.blocked(method, (time.perf_counter() - began) / len(methods))

    worker.get_objects = timed


def size_of(value: Any, depth: int = 2) -> int:
    """An estimate that never pickles. A long list is judged by its first items."""
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if depth and isinstance(value, list | tuple | dict) and value:
        first = [*itertools.islice(value.values() if isinstance(value, dict) else value, 8)]
        return sum(size_of(item, depth - 1) for item in first) * len(value) // len(first)
    return 8


def begin(method: str, actor: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes the stamp out of `kwargs`. None for a call that an actor makes to itself."""
    stamp = kwargs.pop(STAMP, None)
    if stamp is None and _inside.get():
        return None
    queued, size = 0.0, 0
    if call_stats.first_start is None:
        call_stats.first_start = time.time()
    if stamp is not None:
        sent, weight = _STAMP_FORMAT.unpack(stamp)
        if actor:  # waiting for it to be created is not waiting in its queue
            sent = max(sent, call_stats.first_start)
        queued = weight * max(0.0, time.time() - sent)
    if actor:
        args = args[1:]  # without `self`
    if args or kwargs:
        with contextlib.suppress(Exception):  # an argument's own property failed
            size = sum(map(size_of, (*args, *kwargs.values())))
    return _inside.set(True), call_stats.begin(method, actor, queued, size)


def end(method: str, begun: Any) -> None:
    if begun is not None:
        _inside.reset(begun[0])
        call_stats.end(method, begun[1])
