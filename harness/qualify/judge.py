"""A candidate's metrics against a baseline's."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness.qualify.measured import CaseMetrics, Environment, Measured
from harness.qualify.noise import THRESHOLDS, shift
from harness.qualify.verdicts import Row
from harness.result import Verdict

# Near zero, a loss is compared as if it were this large.
_SMALLEST_LOSS = 1e-3
_UNMEASURED = "The candidate did not measure it."
_NEW_BASELINE = "Save a new baseline to keep the gain."


def judge(baseline: Measured, candidate: Measured, attempted: set[str]) -> list[Row]:
    """`attempted` names the cases that have rows of their own, or were left out on purpose."""
    if unlike := unlike_hardware(baseline.environment, candidate.environment):
        return [unlike]
    rows, pairs = [], {}
    for name, ours in candidate.cases.items():
        row = partial(Row, case=name, check="baseline")
        if (theirs := baseline.cases.get(name)) is None:
            rows.append(row(verdict="no baseline", detail="The baseline has no passing run of it."))
        elif differences := _differences(theirs.conditions, ours.conditions):
            rows.append(row(verdict="not comparable", detail=differences))
        else:
            pairs[name] = theirs, ours
    comparisons = sum(len(a.samples.keys() & b.samples.keys()) for a, b in pairs.values())
    for name, (theirs, ours) in pairs.items():
        for check, verdict, detail in _exact(theirs, ours):
            rows.append(Row(case=name, check=check, verdict=verdict, detail=detail))
        rows += _noisy(name, theirs, ours, comparisons)
    for name in baseline.cases:
        if name not in candidate.cases and name not in attempted:
            rows.append(
                Row(case=name, check="run", verdict="skipped", detail="Only the baseline has it.")
            )
    return rows


def unlike_hardware(baseline: Environment, candidate: Environment) -> Row | None:
    differences = _differences(baseline.hardware, candidate.hardware)
    row = Row(case="hardware", check="baseline", verdict="not comparable", detail=differences)
    return row if differences else None


def loss_gap(wanted: list[float], found: list[float]) -> float:
    """Return the largest difference, as a share of what was wanted."""
    pairs = zip(wanted, found, strict=True)
    return max((abs(b - a) / max(abs(a), _SMALLEST_LOSS) for a, b in pairs), default=0.0)


def _differences(theirs: dict[str, Any], ours: dict[str, Any]) -> str:
    """A key that only one side has comes from another version of the harness."""
    return " ".join(
        f"{key} is {json.dumps(ours[key])}, and was {json.dumps(theirs[key])} in the baseline."
        for key in ours
        if theirs.get(key, ours[key]) != ours[key]
    )


def _exact(theirs: CaseMetrics, ours: CaseMetrics) -> Iterator[tuple[str, Verdict, str]]:
    for name, before in theirs.counts.items():
        after = ours.counts.get(name)
        if after is None:
            yield name, "skipped", _UNMEASURED
        elif after == before:
            yield name, "passed", str(after)
        elif after > before:
            yield name, "regression", f"Up from {before} to {after}."
        else:
            yield name, "improved", f"Down from {before} to {after}. {_NEW_BASELINE}"
    if theirs.cpu_fallbacks is not None and ours.cpu_fallbacks is not None:
        yield "cpu_fallbacks", *_fallbacks(set(theirs.cpu_fallbacks), set(ours.cpu_fallbacks))
    if theirs.greedy_tokens is not None:
        if ours.greedy_tokens == theirs.greedy_tokens:
            yield "greedy_tokens", "passed", "The same tokens."
        else:
            yield "greedy_tokens", "wrong result", "The replies differ from the baseline's."
    if len(theirs.losses) != len(ours.losses):
        yield "losses", "wrong result", f"{len(ours.losses)} losses, not {len(theirs.losses)}."
    elif ours.losses:
        gap = loss_gap(theirs.losses, ours.losses)
        detail = f"Up to {gap:.1e} from the baseline's curve; {ours.drift:.1e} is allowed."
        yield "losses", "passed" if gap <= ours.drift else "wrong result", detail


def _fallbacks(before: set[str], after: set[str]) -> tuple[Verdict, str]:
    if new := after - before:
        return "regression", f"Now on the host's CPU: {', '.join(sorted(new))}."
    if gone := before - after:
        return "improved", f"Now on the device: {', '.join(sorted(gone))}. {_NEW_BASELINE}"
    return "passed", ", ".join(sorted(after)) or "None."


def _noisy(case: str, theirs: CaseMetrics, ours: CaseMetrics, comparisons: int) -> Iterator[Row]:
    for name, limits in THRESHOLDS.items():
        if name not in theirs.samples:
            continue
        if name not in ours.samples:
            yield Row(case=case, check=name, verdict="skipped", detail=_UNMEASURED)
            continue
        found = shift(theirs.samples[name], ours.samples[name], limits, comparisons)
        change = found.candidate / found.baseline - 1
        detail = f"{found.baseline:.4g} to {found.candidate:.4g} {limits.unit} ({change:+.1%}). "
        if found.detectable is None:
            detail += "One run on each side shows no spread: raise repeats."
        elif found.detectable < 1:
            detail += f"A worsening of {found.detectable:.1%} would be seen."
        else:
            detail += "Even a factor of 2 could be missed."
        yield Row(
            case=case,
            check=name,
            verdict=found.verdict,
            detail=f"{detail} {_NEW_BASELINE}" if found.verdict == "improved" else detail,
            baseline=found.baseline,
            candidate=found.candidate,
            change=change,
            detectable=found.detectable,
        )
