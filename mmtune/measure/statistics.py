"""What repeated timings can and can't tell apart."""

from collections.abc import Sequence
from statistics import median

LEAST_NOISE = 0.01
"""Back-to-back samples agree better than runs do, so smaller differences are never believed."""


def spread(samples: Sequence[float]) -> float:
    """The relative standard deviation, estimated from the median deviation so that one stall doesn't count."""
    middle = median(samples)
    return 1.4826 * median(abs(sample - middle) for sample in samples) / middle


def noise(first: Sequence[float], second: Sequence[float]) -> float:
    """The relative gap between two medians that chance would explain: three standard errors."""
    pooled = max(spread(first), spread(second))
    return max(LEAST_NOISE, 3 * 1.2533 * pooled * float((1 / len(first) + 1 / len(second)) ** 0.5))


def is_faster(first: Sequence[float], second: Sequence[float]) -> bool:
    return median(first) * (1 + noise(first, second)) < median(second)
