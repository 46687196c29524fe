"""A run's settings, from its arguments and TPUOBS_* variables."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpuobs.model import layout, limits, parsing
from tpuobs.model.errors import MissingExtraError

DEFAULT_LISTEN = "127.0.0.1:10431"

# What each destination imports, and the extra that installs it.
_NEEDS = {
    "gs://": ("google/cloud/storage", "gcp"),
    "cloud-logging": ("google/cloud/logging_v2", "gcp"),
    "otlp": ("opentelemetry/proto", "otel"),
    "tensorboard": ("tensorboard", "tensorboard"),
}

PARSERS: dict[str, Callable[[Any], Any]] = {
    "name": parsing.text,
    "id": lambda value: layout.check_run_id(parsing.text(value)),
    "group": parsing.text,
    "dir": parsing.folder,
    "store": parsing.store,
    "export": parsing.exports,
    "project": parsing.text,
    "listen": parsing.address,
    "sidecar": parsing.switch,
    "linger": parsing.duration,
    "rank": parsing.index,
    "world_size": parsing.count,
    "loss": parsing.text,
    "tokens_per_step": parsing.amount,
    "examples_per_step": parsing.amount,
    "flops_per_step": parsing.amount,
    "peak_flops": parsing.amount,
    "hang_timeout": parsing.positive_duration,
    "close_timeout": parsing.duration,
    "strict": parsing.switch,
    "instrument": parsing.switch,
    "max_journal_size": parsing.size,
    "max_profile_size": parsing.size,
}


def default_dir() -> Path:
    chosen = parsing.setting("dir", parsing.folder)
    data_home = os.environ.get("XDG_DATA_HOME", "").strip() or "~/.local/share"
    return chosen or parsing.folder(data_home) / "tpuobs"


def _script_name() -> str:
    stem = Path(sys.argv[0]).stem if sys.argv else ""
    return stem if stem and not stem.startswith("-") else "run"


@dataclass
class Settings:
    name: str = field(default_factory=_script_name)
    id: str | None = None
    group: str | None = None
    dir: Path = field(default_factory=default_dir)
    store: str | None = None
    export: tuple[str, ...] = ()
    project: str | None = None
    listen: str | None = None
    sidecar: bool = True
    linger: float = 600.0
    rank: int | None = None
    world_size: int | None = None
    loss: str | None = None
    tokens_per_step: float | None = None
    examples_per_step: float | None = None
    flops_per_step: float | None = None
    peak_flops: float | None = None
    hang_timeout: float | None = None
    close_timeout: float | None = None
    strict: bool = False
    instrument: bool = True
    max_journal_size: int = limits.JOURNAL_BYTES
    max_profile_size: int = limits.PROFILE_BYTES

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Settings:
        """An argument wins over its variable, which wins over the default."""
        values = {
            name: parsing.setting(name, parser, given.get(name)) for name, parser in PARSERS.items()
        }
        return cls(**{name: value for name, value in values.items() if value is not None})


def require_extras(store: str | None, exports: Iterable[str]) -> None:
    """Looks on disk, because importing a cloud client into the trainer is what we avoid."""
    for feature in [*exports, (store or "")[:5]]:
        if feature in _NEEDS:
            package, extra = _NEEDS[feature]
            if not any(os.path.isdir(os.path.join(entry, package)) for entry in sys.path):
                raise MissingExtraError(f"Sending to {feature}", extra)
