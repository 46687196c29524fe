"""Takes step numbers from `jax.profiler.StepTraceAnnotation`."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

from tpuobs.instrument import hooks


class AnnotationListener(hooks.Listener, Protocol):
    def annotation(self, name: str, step: Any) -> contextlib.AbstractContextManager[None]:
        """What to enter for an annotated block."""


def _install(jax: Any) -> None:
    # The methods are patched, not the name, so that this reaches code that has imported it.
    annotation = jax.profiler.StepTraceAnnotation
    init, enter, leave = annotation.__init__, annotation.__enter__, annotation.__exit__

    def __init__(self: Any, name: str, **kwargs: Any) -> None:
        init(self, name, **kwargs)
        self._tpuobs_step = (name, kwargs.get("step_num"))

    def __enter__(self: Any) -> Any:
        entered = enter(self)
        try:
            name, step = vars(self).get("_tpuobs_step", (None, None))
            if step is not None:
                self._tpuobs_marks = [one.annotation(name, step) for one in HOOK.listeners]
                for mark in self._tpuobs_marks:
                    mark.__enter__()
        except Exception as error:
            HOOK.failed(error)
        return entered

    def __exit__(self: Any, *exception: Any) -> Any:
        handled = leave(self, *exception)
        try:
            for mark in vars(self).pop("_tpuobs_marks", ()):
                mark.__exit__(*exception)
        except Exception as error:
            HOOK.failed(error)
        return handled

    for method in (__init__, __enter__, __exit__):
        HOOK.patch(annotation, method.__name__, method)


HOOK: hooks.Hook[AnnotationListener] = hooks.Hook("JAX's step annotations", "jax", _install)
