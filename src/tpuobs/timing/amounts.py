"""Reads a logged `tokens` or `examples`, which may be a step's amount or a running total."""

from __future__ import annotations

# Amounts that vary at random rise this many times in a row once in 360,000 tries.
_RISES_OF_A_TOTAL = 8
_TOLERANCE = 0.25


class LoggedAmount:
    """A series that has only ever risen gives no amount until it is clear which it is."""

    def __init__(self) -> None:
        self.kind: str | None = None  # "per step" or "total", once known
        self.rises = 0
        self._first: tuple[int, float] | None = None  # step and value
        self._last: tuple[int, float] | None = None

    @property
    def keeps_rising(self) -> bool:
        return self.kind != "per step" and self.rises >= _RISES_OF_A_TOTAL

    def per_step(self, step: int, value: float, setting: float | None) -> float | None:
        """The amount a step that this value shows, if it shows one."""
        last, self._last = self._last, (step, value)
        first_step, first_value = self._first = self._first or (step, value)
        rose = last is not None and step > last[0] and value > last[1]
        if self.kind is None and last and step > last[0]:
            self.rises += rose
            if not rose:
                self.kind = "per step"
            elif self.keeps_rising:
                # A total, unlike a batch size that is being ramped up, leads back to 0.
                slope = (value - first_value) / (step - first_step or 1)
                counted_steps = (step + 1, step - first_step + 1)
                if any(abs(slope * n - value) < _TOLERANCE * value for n in counted_steps):
                    self.kind = "total"
        if self.kind == "total":
            return (value - last[1]) / (step - last[0]) if last and rose else None
        too_small_for_a_total = setting and 2 * value < setting * (step + 1) and not self.rises
        return value if self.kind == "per step" or too_small_for_a_total else None
