"""Hears of compilations and Orbax checkpoints from JAX, and asks it about memory and preemption."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpuobs.model import catalogue
from tpuobs.model.records import Column
from tpuobs.recording import devices

if TYPE_CHECKING:
    from tpuobs.recording.session import Session

_COMPILE = "/jax/core/compile/"
_BACKEND_COMPILE = f"{_COMPILE}backend_compile_duration"
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_PREEMPTION_SAVE = "/jax/orbax/write/preemption"
# Orbax repeats its asynchronous durations under /jax/checkpoint/; only one family is here.
_STALLS = {
    "/jax/orbax/write/async/blocking_duration_secs": "checkpoint",
    "/jax/orbax/write/blocking_duration_secs": "checkpoint",
    "/jax/checkpoint/write/wait_for_prev_duration_secs": "checkpoint",
    "/jax/orbax/read/total_duration_secs": "restore",
}
_SHORTEST_STALL = 0.001


class JaxHooks:
    """Listeners run inside the user's own calls, so nothing may escape from them."""

    def __init__(self, session: Session, on_attach: Callable[[], None]) -> None:
        self._session = session
        self._on_attach = on_attach
        self._jax: Any = None
        self._listening = True
        self._attaching = threading.Lock()
        self._compiling = threading.local()

    def attach(self) -> None:
        """Does nothing until the user has imported JAX."""
        with self._attaching:
            if self._listening and self._jax is None and (jax := devices.loaded_jax()):
                self._jax = jax
                jax.monitoring.register_event_listener(self._on_event)
                jax.monitoring.register_event_duration_secs_listener(self._on_duration)
                self._on_attach()

    def detach(self) -> None:
        with self._attaching:
            self._listening = False
        if self._jax is not None:
            # Older releases cannot unregister, and the user may have cleared every listener.
            with contextlib.suppress(AttributeError, AssertionError, ValueError):
                self._jax.monitoring.unregister_event_listener(self._on_event)
                self._jax.monitoring.unregister_event_duration_listener(self._on_duration)

    def _on_event(self, event: str, **_: Any) -> None:
        if event == _CACHE_HIT:
            self._compiling.cache_hit = True
        elif event == _PREEMPTION_SAVE and self._listening:
            with self._session.faults.contained("record a preemption"):
                self._session.preempted()

    def _on_duration(self, event: str, seconds: float, **details: Any) -> None:
        if not self._listening:
            return
        with self._session.faults.contained("record an event from JAX"):
            if event.startswith(_COMPILE):
                self._compiled(event, seconds, str(details.get("fun_name", "")))
            elif event in _STALLS and seconds >= _SHORTEST_STALL:
                self._session.span(_STALLS[event], seconds)
                self._session.event(_STALLS[event], {"seconds": seconds})
                self._session.resumed |= _STALLS[event] == "restore"

    def _compiled(self, event: str, seconds: float, function: str) -> None:
        self._session.span("compile", seconds)
        stages = vars(self._compiling)
        name = function[4:-1] if function.startswith("jit(") else function
        stages[event] = (name, seconds)  # an outer function's trace ends last
        if event == _BACKEND_COMPILE:
            cache_hit = stages.pop("cache_hit", False)
            total = sum(spent for of, spent in stages.values() if of == name)
            stages.clear()
            details = {"function": name, "seconds": total, "cache_hit": cache_hit}
            self._session.event("compile", details)
            self._session.self_check.compiled(name)

    def check_preemption(self) -> None:
        """Reads the notice that JAX's own SIGTERM handler leaves. We install no handler."""
        state = devices.distributed_state()
        # JAX aborts the process if its client is used before it has connected. This manager
        # exists only from then until a shutdown begins.
        if (
            getattr(state, "preemption_sync_manager", None)
            and self._session.card.status == "running"
        ):
            try:
                state.client.key_value_try_get("RECEIVED_PREEMPTION_NOTICE")
            except Exception:  # there is no notice, or the client is shutting down
                return
            self._session.preempted()

    def sample_memory(self) -> None:
        jax = devices.started_jax()
        readings: dict[Column, float] = {}
        for position, device in enumerate(jax.local_devices() if jax else ()):
            stats, labels = device.memory_stats() or {}, (("device", str(position)),)
            if "bytes_in_use" in stats:
                # In-use leaves out what compiled programs reserve, often most of the memory.
                used = stats["bytes_in_use"] + stats.get("bytes_reserved", 0)
                readings[Column(catalogue.MEMORY_USED, labels)] = used
            for name, key in (
                (catalogue.MEMORY_RESERVED, "bytes_reserved"),
                (catalogue.MEMORY_LIMIT, "bytes_limit"),
            ):
                if key in stats:
                    readings[Column(name, labels)] = stats[key]
        if readings:
            self._session.readings(readings, time.monotonic())
