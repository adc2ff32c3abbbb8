"""More runs of the cases whose timings are undecided, until they are clear or the time is up."""

import time
from collections.abc import Callable
from statistics import fmean

from harness.qualify.judge import comparable, count_comparisons, harness_explains, shifts
from harness.qualify.measured import Measured
from harness.qualify.noise import LOOKS


def undecided(baseline: Measured, candidate: Measured, both_sides: bool) -> set[str]:
    """Return the cases that should go on. `both_sides` says that the baseline can run too."""
    pairs = comparable(baseline, candidate)
    comparisons = count_comparisons(pairs)
    return {
        name
        for name, (theirs, ours) in pairs.items()
        if ours.sequential
        and ours.runs < LOOKS[-1]
        and (
            # The error rates hold only if a case stops at a look.
            ours.runs not in LOOKS
            or any(
                found.verdict == "inconclusive"
                and (both_sides or found.more_runs)
                and not harness_explains(metric, theirs, ours, found.candidate > found.baseline)
                for metric, found in shifts(theirs, ours, comparisons).items()
            )
        )
    }


def sample_until_clear(
    pending: Callable[[], set[str]],
    seconds: Callable[[str], list[list[float]]],
    run_round: Callable[[set[str]], None],
    deadline: float,
) -> set[str]:
    """Return the cases that the time did not suffice for.

    `seconds` gives the lengths of a case's runs so far, on each side.
    """
    while names := pending():
        left, chosen = deadline - time.monotonic(), set()
        lengths = {name: sum(map(fmean, seconds(name))) for name in names}
        for name in sorted(names, key=lengths.__getitem__):
            if (left := left - lengths[name]) >= 0:
                chosen.add(name)
        if not chosen:
            break
        run_round(chosen)
    return names
