"""`run`: the preflight, then a recipe under supervision."""

from harness.config.job import JobConfig
from harness.result import Result

Config = JobConfig


def execute(config: JobConfig, result: Result) -> None:
    print(config)
