"""`python -m harness [COMMAND] [key=value ...]`."""

import signal
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import FrameType, ModuleType
from typing import NoReturn

from harness.config.compose import for_each_job
from harness.config.errors import suggest
from harness.config.schema import CommandConfig
from harness.console import complain
from harness.errors import ConfigError, HarnessError, Interrupted
from harness.result import Result

# Each is a module in `harness.commands`, with the Hydra config named here.
COMMANDS = {
    "run": "config",
    "doctor": "doctor",
    "explain": "explain",
    "export": "export",
    "pod": "pod",
}


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # `nohup` ignores SIGHUP on purpose.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        sys.exit(_run_jobs(*_split_command(sys.argv[1:])))
    except HarnessError as error:
        complain(error.message)
        sys.exit(error.exit_code)
    except _Signalled as signalled:
        sys.exit(128 + signalled.number)


class _Signalled(BaseException):
    """Not an Exception, so that no library's catch-all can swallow it."""

    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    raise _Signalled(number)


def _split_command(arguments: list[str]) -> tuple[str, list[str]]:
    if not arguments or arguments[0].startswith(("-", "~")) or "=" in arguments[0]:
        return "run", arguments
    name, *rest = arguments
    if name not in COMMANDS:
        raise ConfigError(f"Unknown command '{name}'. {suggest(name, list(COMMANDS))}")
    return name, rest


def _run_jobs(name: str, arguments: list[str]) -> int:
    """A sweep goes on after a failed job, and exits with the code of the first one."""
    command = import_module(f"harness.commands.{name}")
    codes: list[int] = []

    def run_job(config: CommandConfig) -> None:
        codes.append(_execute(name, command, config))
        if codes[-1] > 128:
            raise _Signalled(codes[-1] - 128)

    for_each_job(COMMANDS[name], command.Config, arguments, run_job)
    return next(filter(None, codes), 0)


def _execute(name: str, command: ModuleType, config: CommandConfig) -> int:
    result = Result(name, Path(config.output), config.model_dump(mode="json", by_alias=True))
    result.open()
    try:
        command.execute(config, result)
    except HarnessError as error:
        result.failure = error
    except _Signalled as signalled:
        number = signalled.number
        result.failure = Interrupted(f"Stopped by {signal.Signals(number).name}.", number)
    except Exception:
        result.failure = HarnessError(f"This is a bug in the harness.\n{traceback.format_exc()}")
    result.close()
    if result.failure:
        complain(result.failure.message)
    return result.exit_code
