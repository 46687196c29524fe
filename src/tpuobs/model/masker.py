"""Masks secrets in JSON data: by name, by shape, and by the values that it has learnt."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tpuobs.model import redact
from tpuobs.model.known_secrets import KnownSecrets, is_reference
from tpuobs.model.redact import MASK

_FLAG = re.compile(r"-[\w.-]+")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_-]*|[Xx]-[\w-]+")  # or an HTTP header
_ASSIGNMENT = re.compile(r"([\w.+-]+)=(.*)", re.DOTALL)
# Under a secret's name, a smaller number is a count or a switch, and worth showing.
_SMALLEST_SECRET_NUMBER = 1000
# Under these names, a dict also holds ordinary things such as a project and a user.
_MIXED_SECTIONS = {"credential", "credentials", "creds", "auth"}


class Masker:
    """One thread uses it. It never changes the data that it is given."""

    def __init__(self) -> None:
        self._known = KnownSecrets()
        self._is_learning = False

    def learn(self, data: Any) -> None:
        """Remembers the secrets that are recognised in `data`, to mask them wherever they recur."""
        self._is_learning = True
        try:
            self.mask(data)
        finally:
            self._is_learning = False

    def mask(self, data: Any, parent: str = "") -> Any:
        """`parent` is the key that holds `data`."""
        if isinstance(data, str):
            return self.text(data)
        if isinstance(data, Mapping):
            return self._dict(data, parent)
        if isinstance(data, list | tuple):
            return self._list(list(data), parent)
        return data

    def text(self, text: str) -> str:
        found = redact.find_secrets(text)
        if self._is_learning:
            for start, end, name in found:
                self._known.add(name, text[start:end])
        return redact.mask_spans(text, found + self._known.find(text))

    def _dict(self, data: Mapping[Any, Any], parent: str) -> dict[str, Any]:
        masked = {}
        for key, value in zip(map(str, data), data.values(), strict=True):
            shown = self.text(key)
            while shown != key and (shown in masked or shown in data):
                shown += "*"  # two keys that differ only in a secret are still two keys
            masked[shown] = self._named(_name_in(data, key, parent), value)
        return masked

    def _list(self, items: list[Any], parent: str) -> list[Any]:
        """It may be a command line, or a variable's name and value."""
        if len(items) == 2 and isinstance(items[0], str) and _VARIABLE.fullmatch(items[0]):
            return [self.text(items[0]), self._named(items[0], items[1])]
        masked, flag = [], ""
        for item in items:
            if flag and redact.is_secret(flag, item) and not str(item).startswith("--"):
                masked.append(self._hide(flag, item))
            else:
                masked.append(self._argument(item, parent))
            flag = item if isinstance(item, str) and _FLAG.fullmatch(item) else ""
        return masked

    def _argument(self, item: Any, parent: str) -> Any:
        """In one argument, a value runs to the end, spaces and all."""
        assignment = _ASSIGNMENT.fullmatch(item) if isinstance(item, str) else None
        if assignment and redact.is_secret(assignment[1], assignment[2]):
            return f"{self.text(assignment[1])}={self._hide(assignment[1], assignment[2])}"
        return self.mask(item, parent)

    def _named(self, name: str, value: Any) -> Any:
        if _may_hold_a_secret(value) and redact.is_secret(name, value):
            return self._hide(name, value)
        return self.mask(value, name)

    def _hide(self, name: str, value: Any) -> str:
        if self._is_learning:
            self._learn_all(name, value)
        return MASK

    def _learn_all(self, name: str, value: Any) -> None:
        self.mask(value, name)  # for a part with a shape or a name of its own
        if isinstance(value, str | int):
            self._known.add(name, str(value))
        elif isinstance(value, list):
            for item in value:
                self._learn_all(name, item)
        elif isinstance(value, dict):
            is_mixed = not _MIXED_SECTIONS.isdisjoint(redact.words_of(name))
            for key, item in value.items():
                if not is_mixed or str(key).lower() == "key":
                    self._learn_all(str(key) if is_reference(str(key)) else name, item)


def _name_in(data: Mapping[Any, Any], key: str, parent: str) -> str:
    """What the value under `key` is called. In a container's variables, its neighbour says."""
    if "value" not in data:
        return redact.qualified(parent, key)
    label = data.get("name", data.get("key"))
    return label if key == "value" and isinstance(label, str) else key


def _may_hold_a_secret(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value)
    if value is None or isinstance(value, float):
        return False
    return not isinstance(value, int) or abs(value) >= _SMALLEST_SECRET_NUMBER
