"""`compare`: the verdict on a stored result, against a stored baseline."""

from harness.errors import HarnessError, NoBaselineError
from harness.qualify.conclusion import conclude, record
from harness.qualify.config import CompareConfig
from harness.qualify.stored import read_baseline, read_candidate
from harness.result import Result

Config = CompareConfig


def execute(config: CompareConfig, result: Result) -> None:
    result.claim()
    candidate = read_candidate(config.candidate)
    try:
        if not (config.baseline or config.save_baseline):
            raise NoBaselineError("Say what to compare with: baseline=DIR.")
        baseline = read_baseline(config.baseline) if config.baseline else None
    except HarnessError as error:
        record(result, result.output, candidate, None, error)
        raise
    conclude(config, result, result.output, candidate, baseline)
