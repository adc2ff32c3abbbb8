"""`qualify`: a suite of runs, and one verdict."""

from harness.console import say
from harness.errors import HarnessError
from harness.preflight.static import examine
from harness.qualify.campaign import Campaign, run_trials, tell
from harness.qualify.conclusion import conclude, record
from harness.qualify.config import QualifyConfig
from harness.qualify.judge import unlike_hardware
from harness.qualify.measured import Measured
from harness.qualify.stored import Side, read_baseline
from harness.qualify.verdicts import Row
from harness.result import Result
from harness.signals import Signalled, interruption
from harness.units import plural

Config = QualifyConfig


def execute(config: QualifyConfig, result: Result) -> None:
    assert config.suite
    placement = examine(config).placement
    result.claim(placement.host_index)
    # The hosts of a pod may share the folder.
    folder = result.output / (f"host-{placement.host_index}" if placement.host_index else "")
    candidate = other = baseline = None
    try:
        baseline = read_baseline(config.baseline) if config.baseline else None
        candidate = Campaign(config, placement, folder / "cases", config.python)
        if config.baseline_python:
            other = Campaign(config, placement, folder / "baseline", config.baseline_python)
        devices = plural(placement.devices, f"{placement.device.upper()} device")
        say(f"Qualifying on {devices}, with the suite {config.suite.name}: {placement.reason}.")
        if _is_cleared(candidate, other, baseline):
            run_trials(candidate, other)
    except (HarnessError, Signalled) as stop:
        again = f"The same command with output={config.output} goes on from here."
        error = interruption(stop.number, again) if isinstance(stop, Signalled) else stop
        side = candidate.side() if candidate else Side(Measured(suite=config.suite.name), [], [])
        record(result, folder, side, None, error)
        raise error from None
    side = candidate.side()
    if resumed := candidate.runner.resumed + (other.runner.resumed if other else 0):
        say(f"Took over {plural(resumed, 'run')} from before the interruption.")
    candidate.runner.forget()
    if other:
        other.runner.forget()
        baseline = other.side().measured
        side.rows.extend(_blame_baseline(row) for row in other.side().rows if row.failed)
    elif baseline and config.only:
        baseline.cases = {name: c for name, c in baseline.cases.items() if name in config.only}
    conclude(config, result, folder, side, baseline)


def _is_cleared(candidate: Campaign, other: Campaign | None, baseline: Measured | None) -> bool:
    """Hours of runs are not spent on a verdict that is known already."""
    for campaign, note in ((candidate, ""), (other, " (baseline)")):
        if campaign:
            row = campaign.preflight()
            tell(row.name + note, row.verdict, row.seconds)
            if row.failed:
                return False
    return not (baseline and unlike_hardware(baseline.environment, candidate.environment))


def _blame_baseline(row: Row) -> Row:
    detail = f"With baseline_python: {row.verdict}. {row.detail}"
    return Row(case=row.case, check=f"baseline.{row.check}", verdict="no baseline", detail=detail)
