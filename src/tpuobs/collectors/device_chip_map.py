"""Maps the runtime's devices to this host's chips.

Runtime ids can be numbered over the whole slice, a chip can be one device or two, and the SDK
gives only a list in order of id.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tpuobs.model import catalogue
from tpuobs.model.catalogue import Metric, Sample
from tpuobs.model.chips import LocalChip


class DeviceChipMap:
    """Ties readings to chips, for the two collectors that read the runtime.

    They share one thread, on which `runtime` fills in the ids before `tpumonitoring` uses them. A
    reading that cannot be tied to a chip gives None, never a guess.
    """

    def __init__(self, chips: Sequence[LocalChip]) -> None:
        self._pci_chips = len(chips)
        self._pci_devices = chips[0].chip.devices if chips else 1
        # From the runtime service, sorted: the ids behind the SDK's port, and behind all ports.
        self.sdk_ids: dict[Metric, list[int]] = {}
        self.all_ids: dict[Metric, list[int]] = {}
        self.duty_cycles_seen = 0

    @property
    def chips(self) -> int:
        """Duty cycle has a value a chip, which tells the count where there is no PCI bus to see."""
        duty_cycles = len(self.all_ids.get(catalogue.DUTY_CYCLE, ()))
        return self._pci_chips or duty_cycles or self.duty_cycles_seen

    def from_sdk(self, metric: Metric, values: list[float]) -> list[Sample] | None:
        """None if the values cannot be tied to chips."""
        ids = self.sdk_ids.get(metric, [])
        if len(ids) == len(values):
            return self.by_id(metric, dict(zip(ids, values, strict=True)))
        return self.by_position(metric, values)

    def by_position(self, metric: Metric, values: list[float]) -> list[Sample] | None:
        chips = self.chips or (len(values) if "device" not in metric.labels else 0)
        if len(values) not in (chips, 2 * chips):
            return None
        return _samples(metric, [(n * chips // len(values), n, v) for n, v in enumerate(values)])

    def by_id(self, metric: Metric, values: dict[int, float]) -> list[Sample] | None:
        ids, chips = sorted({*self.all_ids.get(metric, ()), *values}), self.chips
        per_chip = self._pci_devices if "device" in metric.labels else 1
        holds_every_chip = len(ids) in (chips * per_chip, 2 * chips)
        if holds_every_chip or (len(ids) == chips and ids[-1] >= chips * per_chip):
            chip_of = {device: n * chips // len(ids) for n, device in enumerate(ids)}
        elif ids and ids[0] >= 0 and ids[-1] < chips * per_chip:  # some chips, numbered locally
            chip_of = {device: device // per_chip for device in ids}
        else:
            return None
        return _samples(metric, [(chip_of[d], d, value) for d, value in sorted(values.items())])


def _samples(metric: Metric, readings: list[tuple[int, int, float]]) -> list[Sample]:
    if "device" in metric.labels:
        return [Sample(metric, (str(chip), str(device)), v) for chip, device, v in readings]
    by_chip = defaultdict(list)
    for chip, _, value in readings:
        by_chip[chip].append(value)
    return [Sample(metric, (str(chip),), sum(v) / len(v)) for chip, v in by_chip.items()]
