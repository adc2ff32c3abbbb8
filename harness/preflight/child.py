"""Running a stand-alone script with another interpreter, so that nothing of it is left behind."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

_KEPT_BYTES = 1 << 20


@dataclass(frozen=True)
class Outcome:
    # None if the deadline passed; negative for a signal.
    code: int | None
    # The end of standard output and error together.
    text: str

    @property
    def ending(self) -> str:
        if self.code is None:
            return "did not finish in time"
        if self.code < 0:
            return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"exited with code {self.code}"


def run_child(command: list[str], seconds: float, env: Mapping[str, str] | None = None) -> Outcome:
    # A file and not a pipe, which a surviving grandchild could hold open.
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            code = child.wait(seconds)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - _KEPT_BYTES))
        return Outcome(code, output.read().decode(errors="replace"))
