"""`run`: the preflight, then a recipe under supervision."""

from harness.config.job import JobConfig
from harness.config.schema import Text
from harness.errors import ConfigError
from harness.launch.run import run
from harness.paths import CONF
from harness.result import Result


class Config(JobConfig):
    python: Text | None = None


def execute(config: JobConfig, result: Result) -> None:
    if config.recipe is None:
        names = ", ".join(sorted(path.stem for path in (CONF / "recipe").glob("*.yaml")))
        raise ConfigError(f"Choose a recipe, such as recipe=dlrm. Built in: {names}.")
    run(config, result)
