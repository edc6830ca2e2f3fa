"""What repeated timings can and can't tell apart."""

import math
from collections.abc import Sequence
from statistics import median

LEAST_NOISE = 0.01
"""Back-to-back samples agree better than runs do, so smaller differences are never believed."""
STANDARD_ERRORS = 3
"""A gap of fewer standard errors than this is put down to chance."""
_DEVIATION_PER_MEDIAN_DEVIATION = 1.4826
"""For a normal distribution, the standard deviation is this many times the median absolute deviation."""
_MEDIAN_ERROR_PER_MEAN_ERROR = 1.2533
"""For a normal distribution, a median's standard error is this many times a mean's."""


def spread(samples: Sequence[float]) -> float:
    """Estimate the relative standard deviation. It goes by the median deviation, so that one stall doesn't count."""
    middle = median(samples)
    median_deviation = median(abs(sample - middle) for sample in samples)
    return _DEVIATION_PER_MEDIAN_DEVIATION * median_deviation / middle


def noise(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the relative gap between two medians that chance would explain."""
    larger_spread = max(spread(first), spread(second))
    sample_factor = math.sqrt(1 / len(first) + 1 / len(second))
    gap = STANDARD_ERRORS * _MEDIAN_ERROR_PER_MEAN_ERROR * larger_spread * sample_factor
    return max(LEAST_NOISE, gap)


def is_faster(first: Sequence[float], second: Sequence[float]) -> bool:
    """Tell whether the first samples are faster than the second by more than the noise."""
    return median(first) * (1 + noise(first, second)) < median(second)
