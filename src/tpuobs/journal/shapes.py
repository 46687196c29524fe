"""The shapes that readers rely on. A card or note of another shape is treated as damage."""

from __future__ import annotations

import math
from typing import Any

from tpuobs.model.records import Card, Note

_NUMBER, _NONE = (int, float), type(None)
_TEXT_OR_NONE, _STEP = (str, _NONE), (int, _NONE)

Shape = dict[str, Any]

_NOTES: dict[str, Shape] = {
    "event": {"name": str, "source": str, "severity": str, "step": _STEP, "fields": dict},
    "log": {"level": str, "source": str, "message": str},
    "config": {"values": object},
    "environment": {"values": dict},
    "capture": {"values": dict},
}
_OWN_EVENTS: dict[str, Shape] = {
    "compile": {"function": str, "seconds": _NUMBER},
    "hang": {"seconds": _NUMBER, "frozen": bool, "phase": _TEXT_OR_NONE, "threads": list}
    | {"dispatched": _STEP, "completed": _STEP},
    "hang_ended": {"seconds": _NUMBER},
    "frozen": {"rank": int, "seen": _NUMBER, "seconds": _NUMBER},
    "core_states": {"cores": dict},
    "exception": {"type": str, "message": str},
    "runtime_error": {"failure": str, "message": str},
    "wrong_backend": {"backend": str},
}
_CAPTURE: Shape = {"capture": str, "state": str, "reason": _TEXT_OR_NONE, "options": dict}
_CAPTURE |= {"first_step": _STEP, "last_step": _STEP, "request": _TEXT_OR_NONE}
_ENVIRONMENT: Shape = {"versions": dict, "flags": dict, "devices": dict, "command": list}
_ENVIRONMENT |= {"git_commit": _TEXT_OR_NONE}

_TYPES = {"str": str, "int": int, "float": _NUMBER, "bool": bool, "None": _NONE}
_TYPES |= {"dict": dict, "list": list}
_CARD: Shape = {
    name: tuple(_TYPES[part.partition("[")[0]] for part in annotation.split(" | "))
    for name, annotation in Card.__annotations__.items()
}


def _fits(values: dict[str, Any], shape: Shape) -> bool:
    return all(key in values and isinstance(values[key], kinds) for key, kinds in shape.items())


def is_sound_note(note: Note) -> bool:
    if not (_fits(note, {"kind": str, "time": _NUMBER}) and _is_a_time(note["time"])):
        return False
    kind = note["kind"]
    if not _fits(note, _NOTES.get(kind, {})):
        return False
    if kind == "event" and note["source"] != "user":
        return _fits(note["fields"], _OWN_EVENTS.get(note["name"], {}))
    if kind == "environment":
        return all(isinstance(v, _ENVIRONMENT.get(k, object)) for k, v in note["values"].items())
    return kind != "capture" or _fits(note["values"], _CAPTURE)


def _is_a_time(value: float) -> bool:
    return abs(value) < 1e11 and math.isfinite(value)


def is_sound_card(card: Card) -> bool:
    return (
        _fits(vars(card), _CARD)
        and card.writer.isalnum()  # it becomes part of file names
        and all(map(_is_a_time, (card.started, card.opened, card.seen)))
        and all(abs(step or 0) < 2**63 for step in (card.first_step, card.last_step, card.rank))
        and all(isinstance(n, _NUMBER) for n in (*card.seconds.values(), *card.dropped.values()))
        and all(isinstance(count, int) for count in card.untimed.values())
        and all(map(_is_a_total, card.totals.values()))
    )


def _is_a_total(total: object) -> bool:
    return (
        isinstance(total, list) and len(total) == 2 and all(isinstance(n, _NUMBER) for n in total)
    )
