"""Sees how long Orbax's calls block, on every host. Its own events cover only the primary one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

from tpuobs.instrument import hooks
from tpuobs.model import stamps

_CLASSES = ("CheckpointManager", "Checkpointer", "AsyncCheckpointer")
_PHASES = {
    "save": "checkpoint",
    "wait_until_finished": "checkpoint",
    "close": "checkpoint",
    "restore": "restore",
}
# A manager's `save` is called at every step, and mostly returns at once.
_SHORTEST_CALL = 5 * stamps.MILLISECOND


class OrbaxListener(hooks.Listener, Protocol):
    def blocked(self, phase: str, seconds: float) -> None:
        """A call on this thread has just returned."""


def _timed(method: Callable[..., Any], phase: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def timed(*args: Any, **kwargs: Any) -> Any:
        began = stamps.now()
        try:
            return method(*args, **kwargs)
        finally:
            _report(phase, stamps.now() - began)

    return timed


def _report(phase: str, length: int) -> None:
    try:
        if length >= _SHORTEST_CALL:
            for listener in HOOK.listeners:
                listener.blocked(phase, length / stamps.SECOND)
    except Exception as error:
        HOOK.failed(error)


def _install(orbax: Any) -> None:
    for class_name in _CLASSES:
        owner = getattr(orbax, class_name)
        for name, phase in _PHASES.items():
            if name in vars(owner):
                HOOK.patch(owner, name, _timed(vars(owner)[name], phase))


HOOK: hooks.Hook[OrbaxListener] = hooks.Hook("Orbax's calls", "orbax.checkpoint", _install)
