"""`pod`: one command on every host of a slice."""

from harness.pod.command import plan_job
from harness.pod.config import PodConfig
from harness.pod.dry_run import print_commands
from harness.pod.fan_out import FanOut
from harness.pod.jobset import write_jobset
from harness.pod.transport import find_hosts
from harness.result import Result

Config = PodConfig


def execute(config: PodConfig, result: Result) -> None:
    job = plan_job(config)
    if config.jobset:
        write_jobset(config, job)
    elif config.dry_run:
        print_commands(config, job)
    else:
        FanOut(config, job, find_hosts(config), result).run()
