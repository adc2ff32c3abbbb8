"""What a recipe's `main` is given on every rank."""

import threading
from dataclasses import dataclass

from harness.config.job import JobConfig
from harness.job import Job
from harness.runtime.protocol import Runtime
from harness.runtime.reporter import Reporter


@dataclass(frozen=True)
class Worker:
    job: Job
    runtime: Runtime
    reporter: Reporter
    # One rank on each host speaks for all, where all would say the same.
    leads: bool
    # Set when the supervisor orders a stop, or this process receives SIGTERM.
    preempted: threading.Event

    @property
    def config(self) -> JobConfig:
        return self.job.config

    @property
    def global_batch(self) -> int:
        return self.config.train.global_batch(self.runtime.devices)

    def device_memory(self) -> dict[str, int]:
        """As metrics: the device's peak where the runtime reports it, and the recipe's estimate."""
        peak, estimate = self.runtime.peak_bytes(), self.job.device_bytes
        values = {"device_peak_bytes": peak, "device_estimate_bytes": peak and estimate}
        return {name: value for name, value in values.items() if value}

    def say(self, text: str, warning: bool = False) -> None:
        """Once a host, however many ranks call it."""
        if self.leads:
            self.reporter.note(text, warning)
