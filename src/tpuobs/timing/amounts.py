"""Reads a logged `tokens` or `examples`, which may be a step's amount or a running total."""

from __future__ import annotations

PER_STEP, TOTAL = "per step", "total"

# This many rises may show a total, and this many equal values in a row show that it is none.
_ENOUGH = 8
# Amounts that vary fall about as often as they rise. A total falls only when it starts again.
_RISES_TO_A_FALL = 3
_TOLERANCE = 0.25


class LoggedAmount:
    """A series that mostly rises gives no amount until it is clear which kind it is."""

    def __init__(self) -> None:
        self.kind: str | None = None
        self._rises = self._falls = self._equal_in_a_row = 0
        self._base: tuple[int, float] | None = None  # the step and value since which it has risen
        self._last: tuple[int, float] | None = None

    @property
    def keeps_rising(self) -> bool:
        return self.kind != PER_STEP and self._rises >= _ENOUGH

    def per_step(self, step: int, value: float, setting: float | None) -> float | None:
        """The amount a step that this value shows, if it shows one."""
        last, self._last = self._last, (step, value)
        if last is None or step < last[0] or value < last[1]:
            self._base = (step, value)
        follows = last is not None and step > last[0]
        if last and follows and self.kind is None:
            self._judge(step, value, last[1])
        if self.kind == TOTAL:
            rose = last and follows and value >= last[1]
            return (value - last[1]) / (step - last[0]) if last and rose else None
        if self.kind == PER_STEP or (self._equal_in_a_row and not self._rises):
            return value
        is_too_small_for_a_total = setting and 2 * value < setting * (step + 1)
        return value if is_too_small_for_a_total and not self._rises else None

    def _judge(self, step: int, value: float, before: float) -> None:
        self._rises += value > before
        self._falls += value < before
        self._equal_in_a_row = self._equal_in_a_row + 1 if value == before else 0
        varies = self._falls and self._rises <= _RISES_TO_A_FALL * self._falls
        if varies or self._equal_in_a_row >= _ENOUGH:
            self.kind = PER_STEP
        elif self.keeps_rising and self._base and step > self._base[0]:
            # A total, unlike a batch size that is being ramped up, leads back to 0.
            slope = (value - self._base[1]) / (step - self._base[0])
            counted_steps = (step + 1, step - self._base[0] + 1)
            if any(abs(slope * steps - value) < _TOLERANCE * value for steps in counted_steps):
                self.kind = TOTAL
