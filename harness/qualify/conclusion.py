"""From one or two sides to the verdict, the reports and a new baseline."""

from collections.abc import Sequence
from pathlib import Path

from harness.console import say, warn
from harness.errors import HarnessError
from harness.qualify import verdicts
from harness.qualify.config import VerdictConfig
from harness.qualify.judge import judge, newer_than
from harness.qualify.measured import Measured
from harness.qualify.reports.render import show, write_reports
from harness.qualify.reports.report import Report, command_line
from harness.qualify.stored import Side, baseline_path, write_baseline
from harness.qualify.verdicts import Row
from harness.result import Result


def record(
    result: Result,
    folder: Path,
    candidate: Side,
    baseline: Measured | None,
    more: Sequence[Row] = (),
    interrupted: bool = False,
) -> Report:
    """Judge, fill in the result, and write the reports. `more` are not the candidate's rows."""
    rows = [*candidate.rows, *more]
    if baseline and candidate.measured.environment.devices:
        rows += judge(baseline, candidate.measured, {row.case for row in rows})
        candidate.measured.left_out |= newer_than(baseline, candidate.measured)
    places = {case: place for place, case in enumerate(dict.fromkeys(row.case for row in rows))}
    rows.sort(key=lambda row: places[row.case])
    report = Report(
        verdict="interrupted" if interrupted else verdicts.overall(rows),
        rows=rows,
        candidate=candidate.measured,
        baseline=baseline,
        preflight=candidate.preflight,
        command=command_line(),
    ).redacted()
    result.environment = candidate.measured.environment.model_dump(exclude_unset=True)
    result.preflight = candidate.preflight
    result.sections["qualify"] = {
        "verdict": report.verdict,
        "summary": verdicts.tally(rows),
        "verdicts": [row.model_dump(exclude_none=True) for row in rows],
        "versions": report.versions,
        # What a later `compare` starts from.
        "rows": [row.model_dump(exclude_none=True) for row in candidate.rows],
        "measured": candidate.measured.model_dump(exclude_none=True),
        "baseline": baseline and baseline.model_dump(exclude_none=True),
    }
    write_reports(report, folder)
    return report


def record_stop(result: Result, folder: Path, candidate: Side | None, error: HarnessError) -> None:
    """Write the reports of a command that stopped before its verdict."""
    side = candidate or Side(Measured(suite=result.command), [], [])
    row = Row(
        case=result.command, check="run", verdict=verdicts.of_error(error), detail=error.message
    )
    interrupted = error.kind == "signal"
    record(result, folder, side, None, [] if interrupted else [row], interrupted)


def conclude(
    config: VerdictConfig,
    result: Result,
    folder: Path,
    candidate: Side,
    baseline: Measured | None,
    more: Sequence[Row] = (),
) -> None:
    report = record(result, folder, candidate, baseline, more)
    show(report)
    say(f"The report is {folder / 'report.html'}")
    # With nothing measured, there is nothing for a skip to be an exception to.
    error = verdicts.failure(report.rows, config.strict or not candidate.measured.cases)
    if config.save_baseline:
        try:
            _save(candidate, report, baseline_path(config.save_baseline))
        except HarnessError as refusal:
            if not error:
                raise
            warn(refusal.message)
    if error:
        raise error


def _save(candidate: Side, report: Report, path: Path) -> None:
    """Being slower than the old baseline is no obstacle: saving is how that is accepted."""
    failed = any(row.failed for row in candidate.rows) or report.verdict == "wrong result"
    if failed or not candidate.measured.cases:
        warn(f"{path} is not written, because a case did not pass.")
        return
    write_baseline(candidate.measured, path)
    say(f"Saved the baseline in {path}")
