"""Hosts that are set up wrongly, or unlike each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TypedDict

from tpuobs.diagnosis.findings.base import AttemptData, Finding, who
from tpuobs.model.records import Card
from tpuobs.reading.history import combined_notes

_ALIKE_FLAGS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")


class BackendEvidence(TypedDict):
    backend: str
    ranks: list[int]


# For each fact that differs, the ranks that have each value of it.
MismatchEvidence = dict[str, dict[str, list[int]]]


def find(data: AttemptData) -> Iterator[Finding]:
    fell_back = [(j.card, note) for j in data.trainers for note in j.events("wrong_backend")]
    if fell_back:
        card, backend = fell_back[0][0], fell_back[0][1]["fields"]["backend"]
        yield Finding(
            "wrong_backend",
            data.severity_of_an_ending,
            f"JAX ran on {backend}, though {who(card)} is a TPU host.",
            "Run `tpuobs check` there: libtpu may be missing, "
            "or another process may hold the chips.",
            BackendEvidence(backend=backend, ranks=[card.rank for card, _ in fell_back]),
            seconds_lost=card.seen - card.started,
        ).on(card)
    yield from _mismatch(data)


def _mismatch(data: AttemptData) -> Iterator[Finding]:
    facts: dict[str, dict[str, list[Card]]] = defaultdict(lambda: defaultdict(list))
    for journal in data.trainers:
        known = combined_notes(journal, "environment")
        if "versions" not in known:
            continue
        own = {name: known["versions"].get(name) for name in ("python", "jax", "jaxlib", "libtpu")}
        own["git commit"] = known.get("git_commit")
        if devices := known.get("devices"):  # the flags are final once the backend is up
            own |= {
                name: " ".join(sorted(known["flags"].get(name, "").split()))
                for name in _ALIKE_FLAGS
            }
            own["devices"] = f"{devices['local_count']} x {devices['kind']}"
        for name, value in own.items():
            facts[name][value or "none"].append(journal.card)
    differing = {name: values for name, values in facts.items() if len(values) > 1}
    if not differing:
        return
    name, values = next(iter(differing.items()))
    (rare, few), *_, (usual, most) = sorted(values.items(), key=lambda item: len(item[1]))
    odd = few[0] if len(few) == 1 < len(most) else None
    evidence: MismatchEvidence = {
        fact: {value: [card.rank for card in cards][:16] for value, cards in by_value.items()}
        for fact, by_value in differing.items()
    }
    yield Finding(
        "host_mismatch",
        "warning",
        f"Hosts differ in {', '.join(differing)}: {who(few[0])} has {name} {rare}, "
        f"and {who(most[0])} has {usual}.",
        "Hosts that compile different programs hang or diverge. Give all the same image and flags.",
        evidence,
    ).on(odd)
