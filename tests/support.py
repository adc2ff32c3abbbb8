"""Helpers that tests of every part share."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
CRITEO = Path(os.environ.get("HARNESS_TEST_CRITEO", "")).resolve()
HARNESS = [sys.executable, "-m", "harness"]

needs_criteo = pytest.mark.skipif(
    not os.environ.get("HARNESS_TEST_CRITEO"),
    reason="Criteo's licence keeps its samples out of the project: set HARNESS_TEST_CRITEO to them",
)


def unavailable(reason):
    """Skip for want of something on the machine, except in CI, which must have it."""
    if os.environ.get("HARNESS_TEST_REQUIRE_PROGRAMS"):
        pytest.fail(reason)
    pytest.skip(reason)


def eventually(attempt, timeout_s=120):
    """The first true value that `attempt` gives. It may dial a port that is not yet open."""
    deadline = time.monotonic() + timeout_s
    while True:
        with suppress(ConnectionRefusedError):
            if value := attempt():
                return value
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


def require_program(name):
    search = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
    return shutil.which(name, path=search) or unavailable(f"{name} is not installed")


@dataclass
class Finished:
    code: int
    text: str
    output: Path

    @property
    def result(self):
        return json.loads((self.output / "result.json").read_text())

    @property
    def metrics(self):
        assert self.code == 0, self.text
        return self.result["metrics"]

    def finding(self, check_id):
        return next(found for found in self.result["preflight"] if found["id"] == check_id)


def run_harness(output, *arguments, env=None, prefix=(), **options):
    """The real command line, to its end. `text` is standard output and error together."""
    done = subprocess.run(
        [*prefix, *HARNESS, *map(str, arguments), f"output='{output}'"],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    return Finished(done.returncode, done.stdout, Path(output))
