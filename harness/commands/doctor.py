"""`doctor`: the preflight alone, for this environment or for another interpreter's."""


from harness.config.job import JobConfig
from harness.config.schema import Text
from harness.preflight import report
from harness.preflight.static import examine
from harness.result import Result


class Config(JobConfig):
    python: Text | None
    write_pins: Text | None


def execute(config: Config, result: Result) -> None:
    examination = examine(config, config.python)
    result.environment, result.preflight = examination.environment, examination.findings
    report.show(examination.findings, everything=True)
    if error := report.failure(examination.findings):
        raise error
