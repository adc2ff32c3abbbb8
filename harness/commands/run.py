"""`run`: the preflight, then a recipe under supervision."""

from dataclasses import replace
from pkgutil import resolve_name

from harness.config.job import JobConfig
from harness.console import say
from harness.errors import ConfigError, PreflightError
from harness.job import Job
from harness.launch.attempts import run_recipe
from harness.launch.probe import await_import
from harness.launch.progress import summarise
from harness.launch.resume import check_storage, plan_resume
from harness.launch.setup import Setup
from harness.launch.supervisor import watchdog_limits
from harness.paths import CONF
from harness.placement import Placement
from harness.preflight.static import examine
from harness.result import Result
from harness.units import plural

Config = JobConfig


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
        needs = examination.needs
        job = Job(config=config, placement=setup.placement, device_bytes=needs.device_bytes)
        supervisor = setup.supervisor
        if recipe.trains:
            result.config["train"]["batch_size"] = config.train.global_batch(job.placement.devices)
            job = replace(job, can_save=check_storage(setup))
            job = plan_resume(job, config.train.resume, setup.peers)
        setup.probe()
        with setup.peers.together():
            job = replace(job, prepared=recipe.prepare(_as_placed(config, job.placement), say))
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
            run_recipe(job, supervisor, result)
    summarise(result.metrics)
    say(f"Passed. The result is in {result.path}")


def _as_placed(config: JobConfig, placement: Placement) -> JobConfig:
    placed = {"device": placement.device, "devices": placement.devices}
    return config.model_copy(update={"runtime": config.runtime.model_copy(update=placed)})


def _describe(config: JobConfig, placement: Placement) -> str:
    kind = f"TPU {placement.chip or ''}".strip() if placement.device == "tpu" else "CPU"
    hosts = f" over {placement.host_count} hosts" if placement.host_count > 1 else ""
    runtime = config.runtime
    how = f"XLA, {runtime.mode}" if runtime.backend == "xla" else "eager, a process per device"
    return f"on {plural(placement.devices, f'{kind} device')}{hosts} ({how}): {placement.reason}"
