"""Hears of compilations, and of Orbax's saves and restores, through `jax.monitoring`."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Protocol

from tpuobs.instrument import hooks, jax_private

_COMPILE = "/jax/core/compile/"
_BACKEND_COMPILE = f"{_COMPILE}backend_compile_duration"
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_PREEMPTION_SAVE = "/jax/orbax/write/preemption"
_RESTORE_BEGINS = "/jax/orbax/read/storage_type"  # on every host, unlike the durations
# Orbax repeats its asynchronous durations under /jax/checkpoint/; only one family is here.
_STALLS = {
    "/jax/orbax/write/async/blocking_duration_secs": "checkpoint",
    "/jax/orbax/write/blocking_duration_secs": "checkpoint",
    "/jax/checkpoint/write/wait_for_prev_duration_secs": "checkpoint",
    "/jax/orbax/read/total_duration_secs": "restore",
}
_SHORTEST_STALL = 0.001

_compiling = threading.local()  # the stages of this thread's compilation so far


class EventListener(hooks.Listener, Protocol):
    def jax_imported(self) -> None: ...

    def compile_stage_ended(self, seconds: float) -> None: ...

    def compiled(self, function: str, seconds: float, cache_hit: bool) -> None: ...

    def stalled(self, phase: str, seconds: float) -> None:
        """A save or a restore has just stopped blocking."""

    def restoring(self) -> None: ...

    def preempted(self) -> None: ...


def _on_event(event: str, **_: Any) -> None:
    try:
        if event == _CACHE_HIT:
            _compiling.cache_hit = True
        for listener in HOOK.listeners:
            if event == _PREEMPTION_SAVE:
                listener.preempted()
            elif event == _RESTORE_BEGINS:
                listener.restoring()
    except Exception as error:
        HOOK.failed(error)


def _on_duration(event: str, seconds: float, **details: Any) -> None:
    try:
        if event.startswith(_COMPILE):
            _on_compile_stage(event, seconds, str(details.get("fun_name", "")))
        elif event in _STALLS and seconds >= _SHORTEST_STALL:
            for listener in HOOK.listeners:
                listener.stalled(_STALLS[event], seconds)
    except Exception as error:
        HOOK.failed(error)


def _on_compile_stage(event: str, seconds: float, function: str) -> None:
    stages = vars(_compiling)
    name = function[4:-1] if function.startswith("jit(") else function
    stages[event] = (name, seconds)  # an outer function's trace ends last
    for listener in HOOK.listeners:
        listener.compile_stage_ended(seconds)
    if event == _BACKEND_COMPILE:
        cache_hit = stages.pop("cache_hit", False)
        total = sum(spent for of, spent in stages.values() if of == name)
        stages.clear()
        for listener in HOOK.listeners:
            listener.compiled(name, total, cache_hit)


def keep_listening() -> None:
    """Registers the listeners if they are missing, as after `clear_event_listeners()`."""
    if HOOK.is_installed and _on_duration not in jax_private.duration_listeners():
        _register(sys.modules["jax"])


def _register(jax: Any) -> None:
    jax.monitoring.register_event_listener(_on_event)
    jax.monitoring.register_event_duration_secs_listener(_on_duration)


def _install(jax: Any) -> None:
    clear = jax.monitoring.clear_event_listeners

    @functools.wraps(clear)
    def clear_all_but_ours() -> None:
        clear()
        try:
            keep_listening()
        except Exception as error:
            HOOK.failed(error)

    for listener in HOOK.listeners:
        listener.jax_imported()
    _register(jax)
    HOOK.on_removal(lambda: jax_private.unregister_listeners(_on_event, _on_duration))
    HOOK.patch(jax.monitoring, "clear_event_listeners", clear_all_but_ours)


HOOK: hooks.Hook[EventListener] = hooks.Hook("JAX's compilations", "jax", _install)
