"""Turns a config or an event's fields into JSON data: capped, masked, and never failing."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from tpuobs.model import redact
from tpuobs.model.formatting import json_number
from tpuobs.recording.values.arrays import are_ready, is_jax_array
from tpuobs.recording.values.flatten import name_of

CUT = "...[cut]"

_DEEPEST = 20
_MOST_ITEMS = 1000
_SMALL_ARRAY = 64
# How absl's flags, W&B's config, MaxText's and Hugging Face's give their values.
_TO_DICT_METHODS = ("flag_values_dict", "as_dict", "get_keys", "to_dict")


def to_jsonable(value: Any, budget: int) -> Any:
    """`budget` is the most bytes that the result takes as JSON."""
    return _Converter(budget).convert(value, ())


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    package = type(value).__module__.partition(".")[0]
    if package == "omegaconf" and isinstance(value, Mapping):
        return ((key, _omegaconf_item(value, key)) for key in value)
    if isinstance(value, Mapping):
        return value.items()
    if package == "ml_collections" and hasattr(value, "items"):
        return list(value.items())
    if isinstance(value, type):
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value):
        return ((f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value))
    if hasattr(type(value), "model_fields") or hasattr(type(value), "__fields__"):
        return list(value)  # pydantic yields (name, value)
    if hasattr(type(value), "__attrs_attrs__"):
        return ((a.name, getattr(value, a.name, None)) for a in type(value).__attrs_attrs__)
    if type(value).__name__ in ("Namespace", "SimpleNamespace"):
        return list(vars(value).items())
    for name in _TO_DICT_METHODS:
        # Asked of the type, since such objects answer to any attribute, or raise.
        if hasattr(type(value), name) and not hasattr(type(value), "shape"):
            return list(getattr(value, name)().items())
    return None


def _omegaconf_item(config: Any, key: Any) -> Any:
    try:
        return config[key]
    except Exception:  # a missing value, or an interpolation that does not resolve
        return "???"


def _simplified(value: Any) -> Any:
    """A simpler value that stands for this one."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    if hasattr(type(value), "shape") and hasattr(value, "dtype"):
        on_host = str(getattr(value, "device", "cpu")) == "cpu"
        with contextlib.suppress(Exception):
            # Printing an array that is still being computed would wait for the device.
            readable = are_ready([value]) if is_jax_array(value) else on_host
            if readable and math.prod(value.shape) <= _SMALL_ARRAY:
                listed = value.tolist()
                return float(listed) if type(listed) is type(value) else listed
        return f"<array {value.dtype}{list(value.shape)}>"
    return value


class _Converter:
    """One conversion, which spends its budget of bytes as it goes."""

    def __init__(self, budget: int) -> None:
        self._left = budget - 2048  # room for the marks that say what was cut
        self._longest_text = budget // 4

    def convert(self, value: Any, parents: tuple[int, ...]) -> Any:
        try:
            return self._convert(_simplified(value), parents)
        except Exception:
            return self._text(f"<unreadable {type(value).__name__}>")

    def _convert(self, value: Any, parents: tuple[int, ...]) -> Any:
        if value is None or isinstance(value, bool | int | float):
            self._left -= 26
            if isinstance(value, float):
                return json_number(float(value))
            return value if value is None or abs(value) < 2**64 else self._text(f"{value:d}")
        if isinstance(value, str | bytes):
            return self._text(
                value if isinstance(value, str) else repr(value[: self._longest_text])
            )
        if id(value) in parents:
            return self._text("<cycle>")
        items = _items(value)
        if items is None and not isinstance(value, Sequence | Set):
            return self._text(str(value))
        if len(parents) >= _DEEPEST:
            return self._text(CUT)
        self._left -= 40
        parents = (*parents, id(value))
        return self._list(value, parents) if items is None else self._dict(items, parents)

    def _dict(self, items: Iterable[tuple[Any, Any]], parents: tuple[int, ...]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, item in items:
            if self._left <= 0:
                result[CUT] = "more keys"
                break
            name = self._text(name_of(key)[:1024])
            hidden = _is_secret(name, item)
            result[name] = self._text(redact.MASK) if hidden else self.convert(item, parents)
        # As in a container's list of variables.
        if _is_secret(result.get("name", result.get("key")), result.get("value")):
            result["value"] = redact.MASK
        return result

    def _list(self, items: Any, parents: tuple[int, ...]) -> list[Any]:
        result = []
        for item in itertools.islice(items, _MOST_ITEMS):
            if self._left <= 0:
                break
            result.append(self.convert(item, parents))
        result = redact.mask_command(result)
        if len(result) == 2 and _is_secret(*result) and result[0].isupper():  # a variable
            result[1] = redact.MASK
        if len(result) < len(items):
            result.append(f"{CUT} {len(items) - len(result):,} more")
        return result

    def _text(self, text: str) -> str:
        room = max(64, min(self._longest_text, self._left))
        kept = redact.mask_text(text[:room])
        while (size := len(json.dumps(kept))) > room + 2:
            kept = kept[: len(kept) * room // size]
            text = ""
        self._left -= size + 12
        return kept if 0 < len(text) <= room or not kept else kept + CUT


def _is_secret(name: object, item: Any) -> bool:
    return isinstance(name, str) and _may_hold_a_secret(item) and redact.is_secret(name, item)


def _may_hold_a_secret(item: Any) -> bool:
    """Under a secret's name, a switch or a small count is still worth showing."""
    if isinstance(item, str | bytes):
        return bool(item)
    if item is None or isinstance(item, float):
        return False
    return not isinstance(item, int) or abs(item) >= 1000
