"""`pod`: one command on every host of a slice."""

from harness.pod.command import plan_command
from harness.pod.config import PodConfig
from harness.pod.dry_run import print_commands
from harness.pod.fan_out import FanOut
from harness.pod.jobset import write_jobset
from harness.pod.transport import find_hosts
from harness.result import Result

Config = PodConfig


def execute(config: PodConfig, result: Result) -> None:
    command = plan_command(config)
    if config.jobset:
        write_jobset(config, command)
    elif config.dry_run:
        print_commands(config, command)
    else:
        FanOut(config, command, find_hosts(config), result).run()
