"""From one or two sides to the verdict, the reports and a new baseline."""

from pathlib import Path

from harness.console import say, warn
from harness.errors import HarnessError
from harness.qualify import verdicts
from harness.qualify.config import Judging
from harness.qualify.judge import judge
from harness.qualify.measured import Measured
from harness.qualify.reports import Report, command_line, show, write_reports
from harness.qualify.stored import Side, baseline_path, write_baseline
from harness.result import Result


def record(
    result: Result,
    folder: Path,
    candidate: Side,
    baseline: Measured | None,
    stopped_by: HarnessError | None = None,
) -> Report:
    """Judge, fill in the result, and write the reports to `folder`."""
    rows = list(candidate.rows)
    if baseline and candidate.measured.environment.devices:
        rows += judge(baseline, candidate.measured, {row.case for row in rows})
    cases = list(dict.fromkeys(row.case for row in rows))
    rows.sort(key=lambda row: cases.index(row.case))
    if stopped_by and stopped_by.kind != "signal":
        verdict = verdicts.of_error(stopped_by)
        rows.append(
            verdicts.Row(
                case=result.command, check="run", verdict=verdict, detail=stopped_by.message
            )
        )
    report = Report(
        verdict="interrupted"
        if stopped_by and stopped_by.kind == "signal"
        else verdicts.overall(rows),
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


def conclude(
    config: Judging, result: Result, folder: Path, candidate: Side, baseline: Measured | None
) -> None:
    report = record(result, folder, candidate, baseline)
    show(report)
    say(f"The report is {folder / 'report.html'}")
    if config.save_baseline:
        _save(candidate, baseline_path(config.save_baseline))
    # With nothing measured, there is nothing for a skip to be an exception to.
    if error := verdicts.failure(report.rows, config.strict or not candidate.measured.cases):
        raise error


def _save(candidate: Side, path: Path) -> None:
    """A verdict against the old baseline is no obstacle: saving is how a change is accepted."""
    if not candidate.measured.cases or any(row.failed for row in candidate.rows):
        warn(f"{path} is not written, because a case did not pass.")
        return
    write_baseline(candidate.measured, path)
    say(f"Saved the baseline in {path}")
