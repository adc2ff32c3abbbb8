"""`run`: the preflight, then a recipe under supervision."""

import shlex
import sys

from harness.config.job import JobConfig
from harness.config.schema import Text
from harness.console import warn
from harness.errors import ConfigError
from harness.launch.run import run
from harness.paths import CONF
from harness.result import Result

# An evaluation and a short last batch may each compile once or twice.
_KEEPS_COMPILING = 5


class Config(JobConfig):
    python: Text | None = None


def execute(config: JobConfig, result: Result) -> None:
    require_recipe(config)
    try:
        run(config, result)
    finally:
        if result.metrics.get("compiles_after_warmup", 0) >= _KEEPS_COMPILING:
            warn(f"The job kept compiling. This names the line:\n  {_rehearsal(sys.argv[1:])}")


def require_recipe(config: JobConfig) -> None:
    if config.recipe is None:
        names = ", ".join(sorted(path.stem for path in (CONF / "recipe").glob("*.yaml")))
        raise ConfigError(f"Choose a recipe, such as recipe=dlrm. Built in: {names}.")


def _rehearsal(arguments: list[str]) -> str:
    """The same command, without the run's own folder."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    keys = [key for key in arguments[:end] if key != "run" and not key.startswith("output=")]
    return shlex.join(["python", "-m", "harness", "rehearse", *keys, *arguments[end:]])
