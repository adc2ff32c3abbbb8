"""result.json: what a command did, for scripts and for later comparison."""

import json
import os
import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import ConfigError, HarnessError
from harness.preflight.findings import Finding
from harness.redact import redact_json

SCHEMA = 1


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
    host_index: int = 0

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
        """Make the folder, and drop an earlier result so that it cannot pass for this one."""
        try:
            self.output.mkdir(parents=True, exist_ok=True)
            self.path.unlink(missing_ok=True)
        except OSError as error:
            raise self._unwritable(error) from error

    def close(self) -> None:
        """Write atomically. Where the hosts of a pod share the folder, host 0's result stands."""
        if self.host_index and self.path.exists():
            return
        partial = self.output / f".result.{self.host_index}.{os.getpid()}"
        try:
            partial.write_text(json.dumps(redact_json(self.to_json()), indent=2) + "\n")
            partial.replace(self.path)
        except OSError as error:
            self.failure = self.failure or self._unwritable(error)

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
