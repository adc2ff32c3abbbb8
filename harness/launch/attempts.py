"""A recipe's run to its verdict, with the restarts that the config allows."""

from itertools import count

from harness.console import warn
from harness.explain import describe
from harness.job import Job
from harness.launch import faults
from harness.launch.progress import Progress
from harness.launch.record import Record
from harness.launch.resume import plan_resume
from harness.launch.scalars import Scalars
from harness.launch.supervisor import Supervisor, watchdog_limits
from harness.result import Result
from harness.runtime.channel import Message

# Bad input and wrong numbers would only come again.
_RESTARTABLE = ("worker", "deadline")


def run_recipe(job: Job, supervisor: Supervisor, result: Result) -> None:
    recipe, watchdog, logs = job.config.recipe, job.config.watchdog, supervisor.launcher.logs
    assert recipe
    record, progress = Record(result.started, job.placement.devices), Progress()
    listeners: list[Record | Progress | Scalars] = [record, progress]
    if job.placement.host_index == 0:
        listeners.append(Scalars(result.output / "tensorboard"))
    stopped: list[Message] = []
    earlier = result.metrics

    def on_event(event: Message) -> None:
        if event["kind"] == "stopped":
            stopped.append(event)
        for listener in listeners:
            listener.add(event)

    for restarts in count():
        try:
            fault = supervisor.run(job, watchdog_limits(watchdog), on_event)
        finally:
            progress.close()
            result.metrics = earlier | record.metrics()
        if supervisor.memory.peak:
            result.metrics["peak_rss_mb"] = supervisor.memory.peak / 1e6
        if watchdog.restarts:
            result.metrics["restarts"] = restarts
        if fault and fault.error.kind in _RESTARTABLE and (cause := logs.likely_cause()):
            fault.error.message += f"\n{describe(cause)}"
        error = supervisor.peers.settle(fault)
        if error is None:
            break
        can_restart = error.kind in _RESTARTABLE and supervisor.launcher.alive
        if not can_restart or supervisor.preempted or restarts == watchdog.restarts:
            raise error
        warn(f"{error.message}\nRestart {restarts + 1} of {watchdog.restarts}.")
        if recipe.trains:
            job = plan_resume(job, "auto", supervisor.peers)
    if stopped or (supervisor.preempted and not recipe.trains):
        raise faults.preemption(stopped[0]["outcome"] if stopped else "")
    recipe.judge(result.metrics)
