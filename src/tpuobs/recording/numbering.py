"""Gives each `log` call its step."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

from tpuobs.model import limits
from tpuobs.model.records import Labels
from tpuobs.recording.faults import Faults
from tpuobs.recording.values import are_ready, is_jax_array

_MOST_CALLS = 100_000


class Numbering:
    def __init__(self, faults: Faults, on_renumber: Callable[[], object]) -> None:
        self.step: int | None = None  # the latest
        self.stride = 1  # between the last two steps that were logged
        self.marked = False  # `run.step` is in use
        self.in_step = False  # inside a `run.step` block
        self.counted = False  # the numbers so far are ours, not the user's
        self._faults = faults
        self._on_renumber = on_renumber
        self._first_call: tuple[Collection[Any], Labels] = ((), ())
        self._later_keys: set[tuple[Any, Labels]] = set()

    def begin_marks(self) -> None:
        if self.step is not None:
            self._on_renumber()
        self.marked, self.counted = True, False

    def given(self, step: int, keys: Collection[Any], labels: Labels, ours: bool = False) -> None:
        if self.marked:
            return
        if self.counted and not ours:
            self.counted = False
            if self.step == 0:
                self._on_renumber()
        if step != self.step:
            if self.step is not None and step > self.step:
                self.stride = step - self.step
            self.step, self._first_call = step, (keys, labels)
            self._later_keys.clear()
        elif len(self._later_keys) < _MOST_CALLS:
            self._later_keys.update((key, labels) for key in keys)

    def implied(self, keys: Collection[Any], labels: Labels) -> int:
        """The open or latest `run.step`. Without those, a new step starts when a name repeats."""
        step = self.step
        if step is None:
            step, self.counted = 0, True
        elif not self.marked and self._repeats(keys, labels):
            step += 1
        self.given(step, keys, labels, ours=True)
        return step

    def _repeats(self, keys: Collection[Any], labels: Labels) -> bool:
        first_keys, first_labels = self._first_call
        if labels == first_labels and not set(keys).isdisjoint(first_keys):
            return True
        return any((key, labels) in self._later_keys for key in keys)

    def read(self, step: Any) -> Any:
        """`step` as an int; a device array, if it is still pending; None, if it is no step."""
        try:
            if is_jax_array(step) and step.size == 1 and not are_ready([step]):
                return step
            if getattr(getattr(step, "device", None), "type", "cpu") != "cpu":
                raise TypeError("reading a PyTorch device tensor would wait")
            number = step.item() if hasattr(step, "item") else step
            if isinstance(number, float) and number.is_integer():
                number = int(number)
            if abs(operator.index(number)) <= limits.LARGEST_STEP:
                return int(number)
        except (TypeError, ValueError, AttributeError, RuntimeError):
            pass
        shown = repr(step)[:40] if isinstance(step, str | float) else f"a {type(step).__name__}"
        message = f"a step is a whole number up to 2**53, not {shown}. That call was not recorded."
        self._faults.drop("bad_step", message)
        return None
