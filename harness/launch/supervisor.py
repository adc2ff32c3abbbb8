"""Running a job under watch, on this host and in step with the others."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from harness.config.schema import WatchdogConfig
from harness.errors import Fault
from harness.job import Job
from harness.launch.launcher import Launcher
from harness.launch.memory import MemoryWatch
from harness.launch.watch import Limit, Watch
from harness.pod.peers import Peers
from harness.runtime.channel import Message
from harness.signals import Signalled, interruption

# Another host's fault may be the effect of one here that is about to show.
_AFTER_PEER_FAULT_S = 0.3


def watchdog_limits(config: WatchdogConfig) -> dict[str, Limit]:
    startup = Limit("watchdog.startup_s", config.startup_s)
    return {
        "startup": startup,
        "checkpoint": startup,
        "compile": Limit("watchdog.compile_s", config.compile_s),
        "train": Limit("watchdog.step_s", config.step_s),
    }


class Supervisor:
    def __init__(self, launcher: Launcher, peers: Peers) -> None:
        self.launcher = launcher
        self.peers = peers
        self.memory = MemoryWatch()
        self.preempted = False

    def run(
        self, job: Job, limits: Mapping[str, Limit], on_event: Callable[[Message], None]
    ) -> Fault | None:
        """This host's fault, if it had one. No process of the job is left on return."""
        watch = Watch(self.launcher, job, limits, self.memory, on_event)
        try:
            with self._deferring_sigterm():
                self._follow(watch)
            fault = watch.fault
        except Signalled as signalled:
            fault = Fault(interruption(signalled.number))
        self.launcher.end_job()
        watch.collect_logs()
        return fault

    def _follow(self, watch: Watch) -> None:
        trouble_since = None
        while watch.advance():
            if not watch.stopping and (self.preempted or self.peers.asked_to_stop):
                self.preempted = True
                self.peers.ask_to_stop()
                watch.stop()
            if trouble := self.peers.trouble():
                trouble_since = trouble_since or time.monotonic()
                if time.monotonic() - trouble_since > _AFTER_PEER_FAULT_S:
                    if trouble == "deadline":
                        watch.suspect_hang()
                    return

    @contextmanager
    def _deferring_sigterm(self) -> Iterator[None]:
        """Pre-emption leaves time to save. It may signal more than once, so a repeat is ignored."""
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "preempted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)
