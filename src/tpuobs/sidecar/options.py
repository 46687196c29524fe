"""How a sidecar was asked to run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tpuobs.model import parsing

# Where two collectors have the same series, the earlier one's is used.
COLLECTORS = ("tpumonitoring", "runtime", "pci", "host", "driver_log")


def collectors(value: object) -> tuple[str, ...]:
    names = tuple(word.lower().replace("-", "_") for word in parsing.words(value))
    for name in names:
        if name not in (*COLLECTORS, "none"):
            raise ValueError(f"{name!r} is not one of {', '.join(COLLECTORS)}")
    return names


@dataclass
class Options:
    dir: Path
    store: str | None = None
    exports: tuple[str, ...] = ()
    project: str | None = None
    listen: str | None = None
    interval: float = 5.0
    host_agent_interval: float = 60.0
    collectors: tuple[str, ...] = COLLECTORS
    driver_logs: Path | None = None
    all_ranks: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    exit_when_done: bool = False
    linger: float = 600.0
    run: str | None = None  # set where a run started this sidecar: the only run that it sends

    def with_tuning(self, **given: object) -> Options:
        """Fills in the settings that a sidecar started by a run also reads from variables."""
        setting = parsing.setting
        for name in ("interval", "host_agent_interval"):
            seconds = setting(name, parsing.positive_duration, given.get(name))
            setattr(self, name, seconds or getattr(self, name))
        for name in ("driver_logs", "tls_cert", "tls_key"):
            setattr(self, name, setting(name, parsing.folder, given.get(name)))
        self.all_ranks = bool(setting("all_ranks", parsing.switch, given.get("all_ranks")))
        on = setting("collector", collectors, given.get("collector")) or COLLECTORS
        off = setting("no_collector", collectors, given.get("no_collector")) or ()
        self.collectors = tuple(name for name in COLLECTORS if name in on and name not in off)
        return self
