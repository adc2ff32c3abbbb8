"""Whether a noisy metric has changed, given how much it varies between fresh processes."""

import math
from dataclasses import dataclass
from statistics import fmean

from scipy.special import stdtrit

from harness.result import Verdict

# The chance that noise alone fails a whole suite, before the floors lower it further.
FALSE_ALARMS = 0.01
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Threshold:
    unit: str
    # Machines drift between days in ways that one day's repeats do not show. So no change below
    # this share counts, however steady the samples are.
    floor: float
    # A pass rules out a loss of this share, with `CONFIDENCE`.
    cap: float
    higher_is_better: bool = False


THRESHOLDS = {
    "step_ms": Threshold("ms", 0.03, 0.10),
    "trace_ms": Threshold("ms", 0.05, 0.15),
    "compile_s": Threshold("s", 0.10, 0.30),
    "peak_rss_mb": Threshold("MB", 0.05, 0.15),
    "latency_p50_ms": Threshold("ms", 0.05, 0.15),
    "first_token_p50_ms": Threshold("ms", 0.05, 0.15),
    "tokens_per_s": Threshold("tokens/s", 0.05, 0.15, higher_is_better=True),
    "matmul_gflop_s": Threshold("GFLOP/s", 0.03, 0.10, higher_is_better=True),
    "all_reduce_gb_s": Threshold("GB/s", 0.05, 0.15, higher_is_better=True),
}


@dataclass(frozen=True)
class Shift:
    verdict: Verdict
    # Geometric means.
    baseline: float
    candidate: float
    # The smallest factor, less 1, that would have counted. None with one sample on each side.
    detectable: float | None


def shift(
    baseline: list[float], candidate: list[float], limits: Threshold, comparisons: int
) -> Shift:
    """Compare samples by a one-sided t-test on logarithms, with Bonferroni's correction."""
    sides = [[math.log(sample) for sample in side] for side in (baseline, candidate)]
    before, after = means = [fmean(side) for side in sides]
    freedom = len(baseline) + len(candidate) - 2
    if not freedom:
        return Shift("inconclusive", baseline[0], candidate[0], None)
    squares = sum((x - mean) ** 2 for side, mean in zip(sides, means, strict=True) for x in side)
    error = math.sqrt(squares / freedom * (1 / len(baseline) + 1 / len(candidate)))
    band = max(
        math.log1p(limits.floor), -float(stdtrit(freedom, FALSE_ALARMS / comparisons)) * error
    )
    worse_by = before - after if limits.higher_is_better else after - before
    at_worst = worse_by + float(stdtrit(freedom, CONFIDENCE)) * error
    verdict: Verdict = "inconclusive" if max(band, at_worst) > math.log1p(limits.cap) else "passed"
    if abs(worse_by) > band:
        verdict = "regression" if worse_by > 0 else "improved"
    # With very few samples the band can be too wide for a float.
    return Shift(verdict, math.exp(before), math.exp(after), math.expm1(min(band, 20)))
