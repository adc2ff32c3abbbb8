"""Jobs on launchers that all tests share, so that torch_xla is imported once and not per test."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from harness.checkpoint.storage import Folder, candidates_in
from harness.config.compose import compose
from harness.config.job import JobConfig
from harness.errors import HarnessError
from harness.job import Job
from harness.launch.attempts import run_recipe
from harness.launch.launcher import Launcher
from harness.launch.logs import Logs
from harness.launch.probe import await_import
from harness.launch.resume import plan_resume
from harness.launch.supervisor import Supervisor
from harness.launch.watch import Limit
from harness.placement import Placement
from harness.pod.peers import Peers
from harness.result import Result
from harness.runtime.process_tree import descendants
from harness.training.restore import Checkpoint

EAGER = ["runtime.backend=eager"]
REPLICAS = ["runtime.mode=replicas"]
SPMD = ["runtime.mode=spmd"]
LAZY = ["runtime.execution=lazy"]

TINY_DLRM = [
    "recipe=dlrm",
    "recipe.model.tables=[37,5,11]",
    "recipe.model.width=4",
    "recipe.model.bottom=[3,8,4]",
    "recipe.model.top=[8,1]",
    "recipe.data.rows=500",
    "train.batch_size=24",
    "runtime.precision=highest",
]


def devices(count):
    return [f"runtime.devices={count}"]


def config_of(*overrides):
    return compose("config", JobConfig, ["output=unused", *overrides])


@dataclass
class Outcome:
    output: Path
    error: HarnessError | None
    partial_metrics: dict

    @property
    def metrics(self):
        assert self.error is None, self.error.message
        return self.partial_metrics

    @property
    def losses(self):
        return self.metrics["losses"]

    def saved(self):
        """Every tensor of the newest checkpoint."""
        checkpoint = Checkpoint(candidates_in(Folder(str(self.output)))[0])
        tensors = checkpoint.whole()
        for name in {file.tensor for file in checkpoint.manifest.files} - {None}:
            rows = max(file.stop for file in checkpoint.manifest.files if file.tensor == name)
            tensors[name] = checkpoint.rows(name, 0, rows)
        return tensors


class Jobs:
    def __init__(self, folders):
        self._folders = folders
        self._launchers = {}
        self.resources = ExitStack()

    def prepare(self, *overrides, output=None):
        output = output or self._folders.mktemp("job")
        config = compose("config", JobConfig, [f"output='{output}'", *overrides])
        placement = self._place(config)
        job = Job(config=config.placed(placement), placement=placement)
        return job, Supervisor(self._launcher(job), Peers(placement))

    def run(self, *overrides, output=None):
        """What `run` does after its preflight."""
        job, supervisor = self.prepare(*overrides, output=output)
        config = job.config
        result = Result("run", Path(config.output), {})
        result.open()
        error = None
        try:
            if config.recipe.trains:
                job = plan_resume(job, config.train.resume, supervisor.peers)
            run_recipe(
                replace(job, prepared=config.recipe.prepare(config, print)), supervisor, result
            )
        except HarnessError as caught:
            error = caught
        assert not descendants(supervisor.launcher.pid), "a process outlived its job"
        return Outcome(result.output, error, result.metrics)

    def _place(self, config):
        count = config.runtime.devices or 1
        processes = count if config.runtime.backend == "eager" else 1
        return Placement(device="cpu", reason="a test", devices=count, processes=processes)

    def _launcher(self, job):
        backend = job.config.runtime.backend
        if backend not in self._launchers or not self._launchers[backend].alive:
            logs = self.resources.enter_context(Logs(self._folders.mktemp("launcher"), 0))
            launcher = self.resources.enter_context(Launcher(job.config, job.placement, logs))
            imported = await_import(launcher, Limit("the test's patience", 300))
            assert imported.status == "ok", imported
            self._launchers[backend] = launcher
        return self._launchers[backend]
