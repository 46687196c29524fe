"""Sorts what was passed to `log` into numbers, pending arrays and things to refuse."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import operator
import sys
from collections.abc import Mapping
from typing import Any

from tpuobs.model import limits
from tpuobs.model.records import Column
from tpuobs.recording.faults import Faults

_DEEPEST = 16
_DONATED = "was donated to a later step. Return it from the step as a separate output"

_IS_READY, _IS_DELETED = operator.methodcaller("is_ready"), operator.methodcaller("is_deleted")

Key = str | Column


class UnusableError(Exception):
    """The message completes the sentence "<name> ..."."""


class Pending:
    """The device arrays of one `log` call."""

    __slots__ = ("arrays", "keys", "logged_at", "read", "ready_at", "timed", "watched")

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self.arrays: list[Any] = []
        self.logged_at = 0.0
        self.ready_at: float | None = None
        self.watched = False  # it was seen unfinished, so `ready_at` is the device's time
        self.timed = True  # False if no array was left to tell when it finished
        self.read = False

    def __len__(self) -> int:
        return len(self.keys)

    def is_ready(self) -> bool:
        if not are_ready(self.arrays):
            return False
        self.timed = not all(map(_IS_DELETED, self.arrays))
        return True


def are_ready(arrays: list[Any]) -> bool:
    """Deleted arrays count as ready; reading them says what became of them."""
    # `is_ready()` crashes the process on an array that has had `delete()` called. Chained like
    # this, no Python code runs between the two calls, so no other thread can delete it there.
    readiness = map(_IS_READY, itertools.filterfalse(_IS_DELETED, arrays))
    for _ in arrays:
        try:
            return all(readiness)
        except Exception:  # it failed, or was donated just now
            continue
    return True


def as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def is_jax_array(value: Any) -> bool:
    array_type = getattr(sys.modules.get("jax"), "Array", None)
    return array_type is not None and isinstance(value, array_type)


def element_keys(key: Key, length: int) -> list[Key]:
    return [Column(str(key), (("index", str(index)),)) for index in range(length)]


def refuse(faults: Faults, key: Key, why: str) -> None:
    name = (key.name if isinstance(key, Column) else key)[: limits.NAME_CHARACTERS]
    faults.drop("unusable_value", f"{name!r} was not logged: it {why}.", key=name)


def why_unreadable(array: Any, error: Exception) -> str:
    return _DONATED if array.is_deleted() else f"could not be read ({error})"


def _check_shape(shape: tuple[int, ...]) -> bool:
    """True for a vector, False for one element."""
    size = math.prod(shape)
    if size == 1:
        return False
    if size == 0:
        raise UnusableError("is empty")
    if len(shape) > 1:
        raise UnusableError(f"has shape {tuple(shape)}. Log its mean or norm instead")
    if size > limits.VECTOR_ELEMENTS:
        raise UnusableError(
            f"has {size:,} elements, and the limit is {limits.VECTOR_ELEMENTS:,}. Log a summary"
        )
    return True


def _check_jax_array(array: Any) -> None:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise UnusableError("is a tracer. Return it from the jitted function and log it outside")
    if array.is_deleted():
        raise UnusableError(_DONATED)
    if getattr(array.dtype, "kind", "key") not in "biufV":
        raise UnusableError(f"has dtype {array.dtype}, which is not a real number")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise UnusableError("is sharded across hosts. Reduce or replicate it inside the step")


def _host_numbers(value: Any) -> list[float]:
    """A copy of a NumPy or PyTorch value, so that later changes do not reach the record."""
    if hasattr(value, "detach"):
        device = value.device.type
        if device != "cpu":
            way = "from xm.add_step_closure" if device == "xla" else "once it is computed"
            raise UnusableError(
                f"is on the {device} device, and reading it would make training wait. "
                f"Log its .item() {way}"
            )
        value = value.detach()
    items = value.reshape(-1).tolist()
    if any(isinstance(item, str | bytes | complex | None) for item in items):
        if None in items and hasattr(value, "mask"):
            raise UnusableError("has masked elements. Log its .filled(np.nan) instead")
        raise UnusableError(f"has dtype {value.dtype}, which is not a real number")
    return [as_float(item) for item in items]


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def name_of(key: Any) -> str:
    return str(key.value if isinstance(key, enum.Enum) else key)


class Sorted:
    def __init__(self, values: Any, faults: Faults) -> None:
        self.keys: list[Key] = []
        self.numbers: list[float] = []
        self.pending = Pending()
        self._faults = faults
        self._visited = 0
        fields = _fields(values)
        if fields is None:
            message = f"log() takes a dict such as {{'loss': loss}}, not {type(values).__name__}."
            faults.drop("unusable_value", message)
        else:
            self._add_all("", fields, 0)

    def _add_all(self, prefix: str, fields: Mapping[Any, Any], depth: int) -> None:
        for key, value in fields.items():
            name = prefix + name_of(key)
            self._visited += 1
            if self._visited > 2 * limits.SERIES_PER_RUN:
                message = f"a run holds {limits.SERIES_PER_RUN:,} series, and one call had more."
                self._faults.drop("series_limit", message)
                return
            try:
                self._add(name, value, depth)
            except UnusableError as why:
                refuse(self._faults, name, str(why))
            except Exception as error:
                refuse(self._faults, name, f"could not be read ({error!r})")

    def _add(self, key: Key, value: Any, depth: int) -> None:
        if isinstance(value, float | int):
            self._add_numbers([key], [as_float(value)])
        elif is_jax_array(value):
            _check_jax_array(value)
            _check_shape(value.shape)
            self.pending.keys.append(key)
            self.pending.arrays.append(value)
        elif value is None:
            raise UnusableError("is None. Leave the key out when there is no value")
        elif isinstance(value, str | bytes):
            raise UnusableError("is text. Use run.event(...) for text")
        elif (fields := _fields(value)) is not None:
            if depth >= _DEEPEST:
                raise UnusableError(f"is nested more than {_DEEPEST} deep")
            self._add_all(f"{key}/", fields, depth + 1)
        elif isinstance(value, list | tuple):
            self._add_sequence(key, value, depth)
        elif hasattr(value, "shape") and hasattr(value, "tolist"):
            is_vector = _check_shape(value.shape)
            numbers = _host_numbers(value)
            self._add_numbers(element_keys(key, len(numbers)) if is_vector else [key], numbers)
        elif hasattr(value, "__float__"):
            self._add_numbers([key], [as_float(value)])
        else:
            raise UnusableError(f"is a {type(value).__name__}, not a number")

    def _add_sequence(self, key: Key, items: list[Any] | tuple[Any, ...], depth: int) -> None:
        is_vector = _check_shape((len(items),))
        if all(_fields(item) is not None for item in items):
            self._add(key, dict(enumerate(items)), depth)
            return
        for item in items:
            if isinstance(item, list | tuple) or math.prod(getattr(item, "shape", ())) != 1:
                raise UnusableError("is a list of lists or arrays. Log a mean or norm of each")
        keys = element_keys(key, len(items)) if is_vector else [key]
        for item_key, item in zip(keys, items, strict=True):
            self._add(item_key, item, depth)

    def _add_numbers(self, keys: list[Key], numbers: list[float]) -> None:
        self.keys += keys
        self.numbers += numbers
