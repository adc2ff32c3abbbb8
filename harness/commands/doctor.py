"""`doctor`: the preflight alone, for this environment or for another interpreter's."""

from pathlib import Path

from harness.config.job import JobConfig
from harness.config.schema import Text
from harness.console import say
from harness.launch.setup import check_setup
from harness.preflight import report
from harness.preflight.pins import write_pins
from harness.preflight.static import Examination, examine
from harness.result import Result
from harness.units import plural


class Config(JobConfig):
    python: Text | None
    write_pins: Text | None


def execute(config: Config, result: Result) -> None:
    examination = examine(config, config.python, for_doctor=True)
    if config.write_pins:
        facts = examination.facts
        count = write_pins(Path(config.write_pins), facts.installed, str(facts.python.version))
        say(f"Wrote {plural(count, 'pin')} to {config.write_pins}.")
    if config.python:
        _check_other_interpreter(config, examination, result)
    else:
        with check_setup(config, examination, result, everything=True):
            pass
    say(f"The preflight passed: {report.tally(result.preflight)}")


def _check_other_interpreter(config: Config, examination: Examination, result: Result) -> None:
    """There is no roll call: the other hosts would be checking another environment."""
    # Imported here, since its log signatures would slow every other `doctor`.
    from harness.preflight.foreign_probe import probe_interpreter

    result.environment, result.preflight = examination.environment, list(examination.findings)
    report.show(examination.findings, everything=True)
    probed = report.apply_skips(probe_interpreter(config, examination), config.preflight.skip)
    result.preflight += probed
    if any(finding.status != "skip" for finding in probed):
        report.show(probed, everything=True)
    if error := report.failure(result.preflight):
        raise error
