"""Ten million values: the trainer's memory, the journal's size, and the time to read them."""

import numpy as np
import psutil
from common import FOLDER, NAMES, report, timed

import tpuobs

ROWS = 1000


def record(run, steps, dtype=np.float32):
    """Noisy values, as a device would give them. Yields after each tenth of the steps."""
    generator = np.random.default_rng(0)
    for first in range(0, steps, ROWS):
        for step, row in enumerate(generator.normal(2, 1, (ROWS, 6)).astype(dtype).tolist(), first):
            run.log(dict(zip(NAMES, row, strict=True)), step)
        run.flush()
        if (first + ROWS) * 10 // steps > first * 10 // steps:
            yield


def bytes_on_disk(run, pattern):
    return sum(file.stat().st_size for file in (FOLDER / run.id).glob(f"journal/{pattern}"))


def main():
    steps = 1_667_000
    with tpuobs.run("long") as run:
        sizes = [psutil.Process().memory_info().rss / 2**20 for _ in record(run, steps)]
    measured = f"{sizes[0]:.1f} MiB at 1 million values, {sizes[-1]:.1f} at 10 million"
    report("Trainer's memory", measured, "flat", sizes[-1] - sizes[0] < 2)
    sealed = bytes_on_disk(run, "*.seg") / (6 * steps)
    report("Sealed size, float32 noise", f"{sealed:.2f} bytes a value", "6", sealed <= 6)

    seconds, series = timed(lambda: [*map(tpuobs.load(run.id).series, NAMES)])
    assert sum(map(len, series)) == 6 * steps
    report("Reading them all", f"{seconds:.2f} s", "1 s", seconds <= 1)

    with tpuobs.run("doubles") as run:
        list(record(run, 100_000, np.float64))
    sealed = bytes_on_disk(run, "*.seg") / 600_000
    report("Sealed size, float64 noise", f"{sealed:.2f} bytes a value", "6", sealed <= 6)

    with tpuobs.run("live") as run:
        list(record(run, 10_000))
        live = bytes_on_disk(run, "*.tail") / 60_000
    report("Live size", f"{live:.2f} bytes a value", "16", live <= 16)


if __name__ == "__main__":
    main()
