"""`tpuobs check --slice --ray`: the slice check on every slice of a Ray cluster."""

from __future__ import annotations

from typing import Any

from tpuobs.checks import slice_check
from tpuobs.checks.result import Check
from tpuobs.model.errors import TpuobsError
from tpuobs.ray._slices import Slice, cluster_slices, import_ray
from tpuobs.ray._worker import Worker

_SCHEDULING_SECONDS = 30.0


class _Prober(Worker):
    def probe(self, coordinator: str, hosts: int, rank: int, seconds: float) -> slice_check.Report:
        return slice_check.probe(coordinator, hosts, rank, seconds)


def _answers(calls: list[Any], seconds: float) -> list[Any]:
    """None for a call that failed or is late."""
    ray = import_ray()
    ready, _ = ray.wait(calls, num_returns=len(calls), timeout=seconds)
    answers = []
    for call in calls:
        try:
            answers.append(ray.get(call) if call in ready else None)
        except ray.exceptions.RayError:
            answers.append(None)
    return answers


def _check(found: Slice, seconds: float) -> list[Check]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if found.missing:
        return [
            Check("hosts", "failed", f"Ray has {found}. Start Ray there, or replace the slice.")
        ]
    ray, nodes = import_ray(), [node for _, node in sorted(found.nodes.items())]
    names = [f"worker {n} ({node['NodeManagerHostname']})" for n, node in enumerate(nodes)]
    probers = [
        ray.remote(_Prober)
        .options(
            num_cpus=0,
            resources={"TPU": node["Resources"]["TPU"]},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )
        .remote()
        for node in nodes
    ]
    try:
        places = _answers([p.locate.remote() for p in probers], min(seconds, _SCHEDULING_SECONDS))
        if busy := [name for name, place in zip(names, places, strict=True) if place is None]:
            return [
                Check(
                    "hosts",
                    "failed",
                    f"Ray could not get the chips of {', '.join(busy)}. Are they in use?",
                )
            ]
        coordinator = f"{places[0].address}:{places[0].free_port}"
        calls = [p.probe.remote(coordinator, len(nodes), n, seconds) for n, p in enumerate(probers)]
        return slice_check.judge(names, _answers(calls, seconds + 10))
    finally:
        for prober in probers:
            ray.kill(prober)


def check_cluster(seconds: float) -> list[Check]:
    ray = import_ray()
    try:
        ray.init("auto", logging_level="ERROR", log_to_driver=False, ignore_reinit_error=True)
    except ConnectionError:
        raise TpuobsError(
            "No Ray cluster was found. Run this on its head, or set RAY_ADDRESS."
        ) from None
    checks = [
        check._replace(name=f"{found.name}: {check.name}")
        for found in cluster_slices()
        for check in _check(found, seconds)
    ]
    return checks or [Check("slices", "failed", "This Ray cluster has no TPU nodes.")]
