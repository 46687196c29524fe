"""When the device was busy. It runs one program at a time, in the order of dispatch."""

from __future__ import annotations

from collections import deque

from tpuobs.model import stamps

_DURATIONS_KEPT = 5
# The poller never sleeps this long, so looks that are further apart were kept from it.
_CLOSE_LOOKS = 30 * stamps.MILLISECOND
_MOST_PROGRAMS = 1000


class Device:
    """Places each piece of work after the one before.

    An end is known only to lie between two looks at an output. Those are a millisecond apart,
    unless something held the GIL. So the end is put where the program's usual duration would
    put it, but never outside the two looks.
    """

    def __init__(self) -> None:
        self._free_at = 0
        self._durations: dict[str, deque[int]] = {}

    def place(self, work: stamps.Work, earlier: int = 0) -> tuple[int, int, bool]:
        """The work's start and end, and whether they measure one of the loop's programs.

        `earlier` is how long before its stamp the work was dispatched.
        """
        recent = self._durations.get(work.program)
        usual = sorted(recent)[len(recent) // 2] if recent else None
        start = max(work.at - earlier, self._free_at)
        earliest = max(start, work.at + (work.pending_after or 0))
        if work.ready_after is None:
            end, measured = earliest, False
        elif work.pending_after is None:  # it ran within the call that dispatched it
            measured = usual is not None and work.source == stamps.PROGRAM
            end = start
            if usual is not None and measured:
                start = max(self._free_at, end - usual)
        else:
            latest = max(earliest, work.at + work.ready_after)
            is_close = latest - earliest < _CLOSE_LOOKS
            if usual is not None:
                expected = start + usual
            else:
                expected = (earliest + latest) // 2 if is_close else earliest
            end = min(max(expected, earliest), latest)
            is_seen = is_close or end - start > latest - earliest
            measured = usual is not None or (is_seen and work.source != stamps.FIRST_CALL)
            # Looks on either side of the expected end teach nothing new.
            is_news = end != expected or latest - earliest < 2 * stamps.MILLISECOND
            if measured and (is_close if usual is None else is_news):
                self._remember(work.program, end - start)
        self._free_at = end
        return start, end, measured

    def _remember(self, program: str, duration: int) -> None:
        if program not in self._durations:
            if len(self._durations) >= _MOST_PROGRAMS:
                self._durations.clear()
            self._durations[program] = deque(maxlen=_DURATIONS_KEPT)
        self._durations[program].append(duration)
