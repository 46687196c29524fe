"""Logs a failure that repeats every few seconds only once."""

from __future__ import annotations

import logging

# A message may hold a path or a number, so there can be any number of distinct ones.
_MOST_FOR_A_SOURCE = 100


class FailureLog:
    """Logs each distinct failure of a source once, as an error. A source reports on one thread."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._logged: dict[str, set[str]] = {}

    def report(self, source: str, problem: str, cause: Exception | None = None) -> None:
        """With a `cause`, its traceback is logged too."""
        logged = self._logged.setdefault(source, set())
        if problem not in logged and len(logged) < _MOST_FOR_A_SOURCE:
            logged.add(problem)
            self._logger.error("%s: %s", source, problem, exc_info=cause)
