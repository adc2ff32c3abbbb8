"""result.json: what a command did, for scripts and for later comparison."""

import fcntl
import json
import socket
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, get_args

from harness.errors import ConfigError, HarnessError
from harness.findings import Finding
from harness.redact import redact_json

SCHEMA = 1
# Beside the result of `qualify` and of `compare`.
REPORTS = ("junit.xml", "report.md", "report.html")
# Of a suite, gravest first. The candidate's certain fault precedes what `git bisect` skips.
Verdict = Literal[
    "wrong result",
    "crash",
    "timeout",
    "regression",
    "bug",
    "bad input",
    "bad set-up",
    "not comparable",
    "no baseline",
    "skipped",
    "inconclusive",
    "improved",
    "passed",
]
GRAVEST_FIRST: tuple[Verdict, ...] = get_args(Verdict)


@dataclass
class Result:
    """Filled in as a command goes, so that a failure keeps what was known by then."""

    command: str
    output: Path
    config: dict[str, Any]
    environment: dict[str, Any] = field(default_factory=dict)
    preflight: list[Finding] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    # Further top-level keys of one command, such as the causes that `explain` found.
    sections: dict[str, Any] = field(default_factory=dict)
    failure: HarnessError | None = None
    # When the command began, on the monotonic clock.
    started: float = field(default_factory=time.monotonic)
    _host_index: int = field(default=0, init=False)
    _lock: IO[str] | None = field(default=None, init=False)

    @property
    def path(self) -> Path:
        return self.output / "result.json"

    @property
    def exit_code(self) -> int:
        return int(self.failure.exit_code) if self.failure else 0

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "command": self.command,
            "exit_code": self.exit_code,
            "config": self.config,
            "environment": self.environment,
            "preflight": [asdict(finding) for finding in self.preflight],
            "failure": self.failure and _describe(self.failure),
            "metrics": self.metrics,
            **self.sections,
        }

    def open(self) -> None:
        try:
            self.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from error

    def claim(self, host_index: int = 0) -> None:
        """Keep other jobs out of the folder, and drop a result that could pass for this one's.

        The hosts of a pod may share the folder, so each has a lock of its own.
        """
        self._host_index = host_index
        try:
            lock = (self.output / f".lock-{host_index}").open("w")
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock = lock
            self.path.unlink(missing_ok=True)
        except BlockingIOError:
            lock.close()
            raise ConfigError(
                f"Another job is using output={self.output}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise self._unwritable(error) from error

    def close(self) -> None:
        """Write the result, unless the folder is another job's."""
        try:
            if not self._lock:
                self.claim(self._host_index)
            self._write()
        except ConfigError as error:
            self.failure = self.failure or error
        if self._lock:
            self._lock.close()

    def _write(self) -> None:
        """Atomically. Where the hosts of a pod share the folder, host 0's result stands."""
        if self._host_index and (self.output / ".lock-0").exists():
            return
        partial = self.output / f".result-{self._host_index}"
        try:
            partial.write_text(json.dumps(redact_json(self.to_json()), indent=2) + "\n")
            partial.replace(self.path)
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"output={self.output} cannot be written: {error.strerror}. Choose another folder."
        )


def _describe(error: HarnessError) -> dict[str, Any]:
    return {
        "kind": error.kind,
        "host": error.host or socket.gethostname(),
        "rank": error.rank,
        "phase": error.phase,
        "step": error.step,
        "message": error.message,
    }
