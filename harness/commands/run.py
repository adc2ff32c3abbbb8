"""`run`: the preflight, then a recipe under supervision."""

from dataclasses import replace
from itertools import count
from pkgutil import resolve_name

from harness.config.job import JobConfig, RecipeSpec
from harness.console import say, warn
from harness.errors import ConfigError, HarnessError, PreflightError
from harness.launch import faults
from harness.launch.channel import Message
from harness.launch.job import Job
from harness.launch.probe import await_import
from harness.launch.progress import Progress, summarise
from harness.launch.record import Record
from harness.launch.setup import Setup
from harness.launch.supervisor import watchdog_limits
from harness.paths import CONF
from harness.placement import Placement
from harness.preflight.logs import describe
from harness.preflight.static import examine
from harness.result import Result
from harness.training.checkpoint.planning import check_storage, plan_resume
from harness.units import plural

Config = JobConfig

_RESTARTABLE = ("worker", "deadline")


def execute(config: JobConfig, result: Result) -> None:
    recipe = config.recipe
    if recipe is None:
        names = ", ".join(sorted(path.stem for path in (CONF / "recipe").glob("*.yaml")))
        raise ConfigError(f"Choose a recipe, such as recipe=dlrm. Built in: {names}.")
    examination = examine(config)
    config = config.placed(examination.placement)
    with Setup(config, examination, result, everything=False) as setup:
        setup.check_hosts()
        say(f"Running {recipe.name} {_describe(config, setup.placement)}.")
        job = Job(config=config, placement=setup.placement)
        supervisor = setup.supervisor
        if recipe.trains:
            result.config["train"]["batch_size"] = config.train.global_batch(job.placement.devices)
            job = replace(job, can_save=check_storage(setup))
            job = plan_resume(job, config.train.resume, setup.peers)
        setup.probe()
        with setup.peers.together():
            job = replace(job, prepared=recipe.prepare(config, say))
            if supervisor.launcher.pid is None:
                imported = await_import(
                    supervisor.launcher, watchdog_limits(config.watchdog)["startup"]
                )
                if imported.status == "fail":
                    raise PreflightError(f"{imported.found}\nfix: {imported.fix}", phase="import")
        supervisor.launcher.logs.shows_host_output = recipe.launch is not None
        if recipe.supervise:
            resolve_name(recipe.supervise)(job, setup, result)
        else:
            _run_with_restarts(recipe, job, setup, result)
    summarise(result.metrics)
    say(f"Passed. The result is in {result.path}")


def _describe(config: JobConfig, placement: Placement) -> str:
    kind = f"TPU {placement.chip or ''}".strip() if placement.device == "tpu" else "CPU"
    hosts = f" over {placement.host_count} hosts" if placement.host_count > 1 else ""
    runtime = config.runtime
    how = f"XLA, {runtime.mode}" if runtime.backend == "xla" else "eager, a process per device"
    return f"on {plural(placement.devices, f'{kind} device')}{hosts} ({how}): {placement.reason}"


def _run_with_restarts(recipe: RecipeSpec, job: Job, setup: Setup, result: Result) -> None:
    from harness.launch.scalars import Scalars

    supervisor, watchdog = setup.supervisor, job.config.watchdog
    record, progress = Record(result.started, job.placement.devices), Progress()
    listeners: list[Record | Progress | Scalars] = [record, progress]
    if job.placement.host_index == 0:
        listeners.append(Scalars(result.output / "tensorboard"))
    stopped: list[Message] = []

    def on_event(event: Message) -> None:
        if event["kind"] == "stopped":
            stopped.append(event)
        for listener in listeners:
            listener.add(event)

    error: HarnessError | None
    for restarts in count():
        try:
            fault = supervisor.run(job, watchdog_limits(watchdog), on_event)
        finally:
            progress.close()
            result.metrics = record.metrics()
        if supervisor.memory.peak:
            result.metrics["peak_rss_mb"] = supervisor.memory.peak / 1e6
        if watchdog.restarts:
            result.metrics["restarts"] = restarts
        if fault and fault.error.kind in _RESTARTABLE:
            cause = supervisor.launcher.logs.likely_cause()
            fault.error.message += f"\n{describe(cause)}" if cause else ""
        error = setup.peers.settle(fault)
        if error is None:
            break
        can_restart = error.kind in _RESTARTABLE and supervisor.launcher.alive
        if not can_restart or supervisor.preempted or restarts == watchdog.restarts:
            raise error
        warn(f"{error.message}\nRestart {restarts + 1} of {watchdog.restarts}.")
        if recipe.trains:
            job = plan_resume(job, "auto", setup.peers)
    if stopped or (supervisor.preempted and not recipe.trains):
        raise faults.preemption(stopped[0]["outcome"] if stopped else "")
    recipe.judge(result.metrics)
