"""Observability for training on TPUs.

The names here, `tpuobs.flops`, `tpuobs.ray` and `tpuobs.mldiagnostics` are public. The other
submodules are private and may change. Importing this starts nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tpuobs.model.version import __version__ as __version__

if TYPE_CHECKING:
    from tpuobs import flops as flops
    from tpuobs import mldiagnostics as mldiagnostics
    from tpuobs import ray as ray
    from tpuobs.api.listing import runs, table
    from tpuobs.api.loaded import LoadedRun, load
    from tpuobs.diagnosis.doctor import Diagnosis
    from tpuobs.diagnosis.findings.base import Finding
    from tpuobs.model.errors import RunNotFoundError, TpuobsError
    from tpuobs.reading.history import Series
    from tpuobs.reading.listing import RunSummary
    from tpuobs.recording.opening import (
        batches,
        configure,
        current_run,
        event,
        log,
        phase,
        profile,
        profile_steps,
        run,
        step,
    )
    from tpuobs.recording.run import Run

__all__ = [
    "Diagnosis",
    "Finding",
    "LoadedRun",
    "Run",
    "RunNotFoundError",
    "RunSummary",
    "Series",
    "TpuobsError",
    "batches",
    "configure",
    "current_run",
    "event",
    "load",
    "log",
    "phase",
    "profile",
    "profile_steps",
    "run",
    "runs",
    "step",
    "table",
]

_SUBMODULES = ("flops", "mldiagnostics", "ray")
# Each name is imported when it is first used, so that a trainer never loads the readers.
_HOMES = dict.fromkeys(__all__, "recording.opening") | {
    "Diagnosis": "diagnosis.doctor",
    "Finding": "diagnosis.findings.base",
    "LoadedRun": "api.loaded",
    "Run": "recording.run",
    "RunNotFoundError": "model.errors",
    "RunSummary": "reading.listing",
    "Series": "reading.history",
    "TpuobsError": "model.errors",
    "load": "api.loaded",
    "runs": "api.listing",
    "table": "api.listing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _import_module(f"tpuobs.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tpuobs' has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"tpuobs.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
