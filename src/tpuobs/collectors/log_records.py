"""Parses one libtpu log file as it grows."""

from __future__ import annotations

import datetime
import re
from dataclasses import dataclass

LEVELS = {"I": "info", "W": "warning", "E": "error", "F": "fatal"}

_LONGEST_RECORD = 16 << 10
_PREFIX = re.compile(
    r"([IWEF])(\d\d)(\d\d) (\d\d):(\d\d):(\d{1,12}\.\d{1,9}) +\d+ (\S{1,200}?)\] ?(.*)", re.ASCII
)
_FILE_DATE = re.compile(r"\.(\d{4})(\d\d)\d\d-\d{6}\.", re.ASCII)


@dataclass
class LogRecord:
    time: float
    level: str
    source: str
    message: str


class LogParser:
    """Splits one file's bytes into records, under its DriverLog's lock.

    Between calls it holds at most one unfinished line and one open record, each of bounded size.
    """

    def __init__(self, file_name: str, now: float) -> None:
        # A record has no year; its file's name does.
        today, dated = datetime.date.fromtimestamp(now), _FILE_DATE.search(file_name)
        self._year, self._month = map(int, dated.groups()) if dated else (today.year, today.month)
        self._partial = b""
        self._open: LogRecord | None = None

    def feed(self, data: bytes) -> list[LogRecord]:
        """The records that are known to be whole. The last may yet be continued."""
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:_LONGEST_RECORD]
        whole = []
        for raw in lines:
            line = raw[:_LONGEST_RECORD].decode(errors="replace").rstrip("\r")
            if record := self._begin(line):
                whole += self.finish()
                self._open = record
            elif self._open and len(self._open.message) < _LONGEST_RECORD:
                self._open.message = f"{self._open.message}\n{line}"[:_LONGEST_RECORD]
        return whole

    def finish(self) -> list[LogRecord]:
        record, self._open = self._open, None
        return [record] if record else []

    def _begin(self, line: str) -> LogRecord | None:
        if not (match := _PREFIX.fullmatch(line)):
            return None
        month, day, hour, minute = map(int, match.group(2, 3, 4, 5))
        time = float(match[6])
        if month:  # else it was written before logging began, and the seconds are Unix time
            year = self._year + (month < self._month - 6)
            try:
                time += datetime.datetime(year, month, day, hour, minute).timestamp()
            except (ValueError, OverflowError):
                return None
            self._year, self._month = year, month
        return LogRecord(time, LEVELS[match[1]], match[7], match[8])
