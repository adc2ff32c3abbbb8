"""Where a noisy metric moves from one level to another, over many results."""

import math
from itertools import pairwise
from statistics import fmean, median_low

import numpy as np
from scipy.special import stdtrit

from harness.qualify.noise import FALSE_ALARMS

# With fewer results, the differences between neighbours may mostly be real changes.
ENOUGH_RESULTS = 5
# A difference of this many times the median one is taken for a change, and not for noise.
_OUTLIER = 8


def level_starts(samples: list[list[float]], floor: float, comparisons: int) -> list[int] | None:
    """Return the index at which each level begins, or None if the noise cannot be known.

    `samples` has each result's runs. No change below the share `floor` counts.
    """
    logs = [[math.log(sample) for sample in runs] for runs in samples]
    means = list(map(fmean, logs))
    variance, freedom = _noise(logs, means)
    if not freedom:
        return None
    # This is a two-sided t-test, with Bonferroni's correction for figures and for places.
    critical = float(stdtrit(freedom, FALSE_ALARMS / 2 / comparisons / (len(means) - 1)))
    # The least penalty keeps rounding errors from splitting equal values.
    starts = _partition(means, max(critical**2 * variance, 1e-9))
    while len(starts) > 1:
        levels = [fmean(means[start:end]) for start, end in pairwise([*starts, len(means)])]
        gaps = [abs(after - before) for before, after in pairwise(levels)]
        if min(gaps) > math.log1p(floor):
            break
        del starts[1 + gaps.index(min(gaps))]
    return starts


def _noise(logs: list[list[float]], means: list[float]) -> tuple[float, float]:
    """Return the variance of one result's mean, and its degrees of freedom.

    A machine varies more between nights than between one night's runs, so the larger counts.
    """
    freedom: float = sum(len(runs) - 1 for runs in logs)
    squares = sum((x - mean) ** 2 for runs, mean in zip(logs, means, strict=True) for x in runs)
    variance = squares / freedom * fmean(1 / len(runs) for runs in logs) if freedom else 0.0
    if len(means) < ENOUGH_RESULTS:
        return variance, freedom
    steps = [abs(after - before) for before, after in pairwise(means)]
    limit = _OUTLIER * median_low(steps)
    usual = [step for step in steps if step <= limit]
    nightly = fmean(step**2 for step in usual) / 2
    # Neighbouring differences share a result, so each is worth two thirds of a free one.
    nightly_freedom = 2 * len(usual) / 3
    if nightly > 4 * variance:
        return nightly, nightly_freedom
    return max(variance, nightly), freedom + nightly_freedom


def _partition(values: list[float], penalty: float) -> list[int]:
    """Find the levels with the least sum of squared errors, plus `penalty` for each level."""
    sums = np.concatenate([[0.0], np.cumsum(np.subtract(values, values[0]))])
    best, previous = np.zeros(len(sums)), [0]
    for end in range(1, len(sums)):
        # The values' own squares are the same in every partition, and are left out.
        costs = best[:end] - (sums[end] - sums[:end]) ** 2 / np.arange(end, 0, -1)
        previous.append(int(costs.argmin()))
        best[end] = costs[previous[end]] + penalty
    starts = [previous[-1]]
    while starts[-1]:
        starts.append(previous[starts[-1]])
    return starts[::-1]
