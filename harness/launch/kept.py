"""A launcher that outlasts a command, in a process that runs many."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from harness.config.job import JobConfig
from harness.launch.launcher import Launcher, launcher_environment
from harness.launch.logs import Logs
from harness.launch.overlay import worker_python
from harness.placement import Placement


class KeptLauncher:
    """It holds one at a time, since a second would count towards a job's memory."""

    def __init__(self) -> None:
        self._launcher: Launcher | None = None
        self._started_with: object = None
        self._host_index = 0
        self._stack = ExitStack()

    def lend(self, config: JobConfig, placement: Placement, logs: Logs) -> Launcher:
        python, path = worker_python(config)
        needed = config.runtime.backend, python, set(path), launcher_environment(config, placement)
        kept = self._launcher
        if kept and kept.alive and not kept.busy and needed == self._started_with:
            return kept
        self.close()
        self._launcher = self._stack.enter_context(Launcher(config, placement, logs))
        self._started_with, self._host_index = needed, placement.host_index
        return self._launcher

    def close(self) -> None:
        if not (launcher := self._launcher):
            return
        # Its last command has closed the logs, and it may have last words.
        with Logs(launcher.logs.folder.parent, self._host_index) as launcher.logs:
            self._stack.close()
        self._launcher = None


_kept: ContextVar[KeptLauncher | None] = ContextVar("kept", default=None)


def kept_launcher(config: JobConfig, placement: Placement, logs: Logs) -> Launcher | None:
    """Return None outside `keeping_launcher`."""
    kept = _kept.get()
    return kept.lend(config, placement, logs) if kept else None


@contextmanager
def keeping_launcher() -> Iterator[None]:
    token = _kept.set(kept := KeptLauncher())
    try:
        yield
    finally:
        _kept.reset(token)
        kept.close()
