"""Reserves whole slices through Ray, and says what a cluster has when it cannot."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tpuobs.model import formatting
from tpuobs.model.errors import MissingExtraError, SettingError, TpuobsError

OLDEST_RAY = (2, 61)

_POD_TYPE, _TOPOLOGY = "ray.io/tpu-pod-type", "ray.io/tpu-topology"
_SLICE_NAME, _WORKER_ID = "ray.io/tpu-slice-name", "ray.io/tpu-worker-id"
_COUNTED_IN_CHIPS = ("v5litepod", "v6e")  # the other generations' names count cores
_FLAT = ("v2", "v3", *_COUNTED_IN_CHIPS)


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise MissingExtraError("tpuobs.ray", "ray") from None
    return ray


class Slice(NamedTuple):
    name: str
    accelerator: str
    hosts: int  # that it should have
    nodes: dict[int, dict[str, Any]]  # those alive, by worker id

    @property
    def missing(self) -> list[int]:
        return [worker for worker in range(self.hosts) if worker not in self.nodes]

    def __str__(self) -> str:
        lacks = f", without worker {', '.join(map(str, self.missing))}" if self.missing else ""
        return f"{self.name} ({self.accelerator}, {len(self.nodes)} of {self.hosts} hosts{lacks})"


def _chips(accelerator: str) -> int:
    generation, _, number = accelerator.rpartition("-")
    return int(number) if generation in _COUNTED_IN_CHIPS else max(1, int(number) // 2)


def cluster_slices() -> list[Slice]:
    by_name = defaultdict(list)
    for node in import_ray().nodes():
        if node["Alive"] and node["Resources"].get("TPU") and _POD_TYPE in node["Labels"]:
            by_name[node["Labels"].get(_SLICE_NAME) or node["NodeID"][:8]].append(node)
    found = []
    for name, nodes in sorted(by_name.items()):
        accelerator = nodes[0]["Labels"][_POD_TYPE]
        hosts = max(len(nodes), _chips(accelerator) // int(nodes[0]["Resources"]["TPU"]))
        by_worker = {int(node["Labels"].get(_WORKER_ID, 0)): node for node in nodes}
        found.append(Slice(name, accelerator, hosts, by_worker))
    return found


def parse_accelerator(typed: str) -> str:
    name = re.sub(r"^tpu-?(?=v)", "", str(typed).strip().lower())
    name = re.sub(r"^(tpu|v)?7x-", "v7x-", name.replace("v5e-", "v5litepod-"))
    if not re.fullmatch(r"v\d[a-z]*-[1-9]\d{0,4}", name):
        raise SettingError(
            f"accelerator={typed!r} is not a TPU type such as 'v6e-16' or 'v5p-128'."
        )
    return name


def usual_topology(accelerator: str) -> str:
    """The most nearly square or cubic one, for a slice that the cluster has yet to scale up."""
    sides = [1, 1] if accelerator.rpartition("-")[0] in _FLAT else [2, 2, 1]
    while math.prod(sides) < _chips(accelerator):
        sides = sorted([2 * min(sides), *sorted(sides)[1:]])
    return "x".join(map(str, sides))


def _unmet(wanted: str, timeout: float) -> TpuobsError:
    ray = import_ray()
    free = ray.available_resources()
    has = "; ".join(map(str, cluster_slices())) or "no TPU slices"
    return TpuobsError(
        f"Ray could not reserve {wanted} in {formatting.duration(timeout)}. The cluster has {has}, "
        f"with {free.get('TPU', 0):g} chips free. Ask for what it has, or raise timeout."
    )


def _slice_group(accelerator: str, slices: int, timeout: float) -> Any:
    ray = import_ray()
    if tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < OLDEST_RAY:
        needed = ".".join(map(str, OLDEST_RAY))
        raise TpuobsError(
            f"launch needs Ray {needed} or newer to reserve TPUs, not {ray.__version__}."
        )
    from ray.util.tpu import slice_placement_group

    known = next((found for found in cluster_slices() if found.accelerator == accelerator), None)
    node = next(iter(known.nodes.values())) if known else {"Labels": {}, "Resources": {}}
    per_host = int(node["Resources"].get("TPU", 0)) or None
    # Ray would otherwise take one host of a larger slice for a single-host request.
    is_single_host = known.hosts == 1 if known else _chips(accelerator) <= 8
    try:
        return slice_placement_group(
            node["Labels"].get(_TOPOLOGY) or usual_topology(accelerator),
            accelerator.rpartition("-")[0],
            num_slices=slices,
            chips_per_vm=per_host,
            head_reservation_timeout_s=timeout / slices,
            bundle_label_selector=[{_POD_TYPE: accelerator}] * slices if is_single_host else None,
        )
    except ValueError as error:
        raise SettingError(f"accelerator={accelerator!r} cannot be used: {error}") from None


@contextlib.contextmanager
def reserve(accelerator: str | None, count: int, timeout: float) -> Iterator[Any]:
    """A placement group with a bundle a host, for `count` slices or, with no TPU, hosts."""
    ray, deadline = import_ray(), time.monotonic() + timeout
    wanted = f"{count} x {accelerator}" if accelerator else formatting.plural(count, "host")
    with contextlib.ExitStack() as held:
        if accelerator:
            try:
                slices = _slice_group(accelerator, count, timeout)
            except (TimeoutError, RuntimeError):
                raise _unmet(wanted, timeout) from None
            held.callback(slices.shutdown)
            group = slices.placement_group
        else:
            # A sliver of CPU, so that several workers fit on one small machine.
            group = ray.util.placement_group([{"CPU": 0.01}] * count, strategy="SPREAD")
            held.callback(ray.util.remove_placement_group, group)
        if not group.wait(max(1, math.ceil(deadline - time.monotonic()))):
            held.close()
            raise _unmet(wanted, timeout)
        yield group
