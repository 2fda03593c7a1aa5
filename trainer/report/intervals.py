"""95% intervals: how far a metric could move on another draw of as many evaluation records."""

import math
from collections.abc import Callable, Mapping

import numpy as np

Interval = tuple[float, float]

PARTS = 20
NORMAL = 1.96
# Student's t at 97.5%, from 1 degree of freedom on
STUDENT = (
    *(12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23),
    *(2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10, 2.09),
)

UNBOUNDED = (-math.inf, math.inf)
# The values that a metric can take, by the last word of its name
METRIC_RANGES: dict[str, Interval] = {
    **dict.fromkeys(("accuracy", "f1"), (0.0, 1.0)),
    **dict.fromkeys(("kl", "mae", "rmse"), (0.0, math.inf)),
    "r2": (-math.inf, 1.0),
    "pearson": (-1.0, 1.0),
}


def of_mean(values: np.ndarray, weights: np.ndarray, value_range: Interval | None = None) -> Interval | None:
    """Wilson's for a share, which stays honest when all of a few answers are right.

    Without `value_range`, the interval crosses 0 or 1 only if one of `values` does.
    """
    mean = float(np.average(values, weights=weights))
    count = weights.sum() ** 2 / (weights**2).sum()
    if np.isin(values, (0, 1)).all():
        pull = NORMAL**2 / count
        reach = NORMAL * math.sqrt(mean * (1 - mean) / count + pull / (4 * count))
        return max((mean + pull / 2 - reach) / (1 + pull), 0.0), min((mean + pull / 2 + reach) / (1 + pull), 1.0)
    if len(values) < 2:
        return None
    error = math.sqrt(np.average((values - mean) ** 2, weights=weights) / max(count - 1, 1))
    reach = error * (STUDENT[len(values) - 2] if len(values) <= PARTS else NORMAL)
    return _clip_interval(mean, reach, value_range or _infer_range(values))


def jackknife(
    measure: Callable[[np.ndarray], dict[str, float]], count: int, ranges: Mapping[str, Interval] = METRIC_RANGES
) -> dict[str, Interval]:
    """For any metrics. `measure` takes them on some of `count` records, with a twentieth left out at a time."""
    parts = min(count, PARTS)
    if parts < 2:
        return {}
    part = np.random.default_rng(0).permutation(count) % parts
    without = [measure(np.flatnonzero(part != left_out)) for left_out in range(parts)]
    intervals = {}
    for name, value in measure(np.arange(count)).items():
        values = np.array([metrics.get(name, math.nan) for metrics in without])
        if np.isfinite(values).all():
            reach = STUDENT[parts - 2] * math.sqrt(parts - 1) * float(values.std())
            intervals[name] = _clip_interval(value, reach, ranges.get(name.rpartition("_")[2], UNBOUNDED))
    return intervals


def _infer_range(values: np.ndarray) -> Interval:
    lower = 0.0 if values.min() >= 0 else -math.inf
    return lower, min((bound for bound in (0.0, 1.0) if values.max() <= bound), default=math.inf)


def _clip_interval(center: float, radius: float, value_range: Interval) -> Interval:
    """The interval always contains `center`: a custom metric can have a built-in's name and another range."""
    lower, upper = value_range if value_range[0] <= center <= value_range[1] else UNBOUNDED
    return max(center - radius, lower), min(center + radius, upper)
