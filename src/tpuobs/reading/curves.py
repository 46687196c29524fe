"""Series cut down to what a chart can show, without losing a spike."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuobs.reading.history import Series

BUCKETS = 600

_MOST_MARKS = 200


def within(series: Series, axis: str, low: float, high: float) -> Series:
    """With one point more at each end, so that the line reaches the chart's edges."""
    positions = series.times if axis == "time" else series.steps
    inside = (positions >= low) & (positions <= high)
    kept = inside.copy()
    kept[1:] |= inside[:-1]
    kept[:-1] |= inside[1:]
    return Series(series.steps[kept], series.times[kept], series.values[kept])


def curve(series: Series, buckets: int = BUCKETS) -> dict[str, Any]:
    """The lowest and highest real point of each bucket. `trend` is their bucket's mean."""
    values, count = series.values, len(series)
    finite = np.isfinite(values)
    broken = np.flatnonzero(~finite)
    broken = broken[:: len(broken) // _MOST_MARKS + 1]
    shown, trend = np.arange(count), values
    if count > 2 * buckets:
        size = -(-count // buckets)
        rows = -(-count // size)

        def bucketed(filler: float) -> Any:
            padded = np.full(rows * size, filler)
            np.copyto(padded[:count], values, where=finite)
            return padded.reshape(rows, size)

        starts = np.arange(rows) * size
        extremes = (starts + bucketed(np.inf).argmin(1), starts + bucketed(-np.inf).argmax(1))
        shown = np.unique(np.concatenate([[0, count - 1], broken, *extremes]))
        means = bucketed(0.0).sum(1) / np.maximum(np.add.reduceat(finite, starts, dtype=int), 1)
        trend = means[shown // size]
    real = values if len(broken) == 0 else values[finite]

    def listed(numbers: Any) -> list[float | None]:
        return [n if ok else None for n, ok in zip(numbers.tolist(), finite[shown], strict=True)]

    return {
        "count": count,
        "step": series.steps[shown].tolist(),
        "time": series.times[shown].tolist(),
        "value": listed(values[shown]),
        "trend": listed(trend) if len(shown) < count else None,
        "non_finite": [{"step": int(series.steps[n]), "time": series.times[n]} for n in broken],
        "last": values[-1] if count else None,
        "mean": real.mean() if len(real) else None,
        "deviation": real.std() if len(real) else None,
    }
