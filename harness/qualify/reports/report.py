"""What every report shows."""

import re
import shlex
import sys
from typing import Any

from pydantic import BaseModel

from harness.findings import Finding
from harness.qualify.measured import COUNTS, Measured
from harness.qualify.verdicts import Row, tally
from harness.redact import redact_json
from harness.units import plural

# Logs hold escape codes and undecodable bytes, which neither XML nor a terminal may be given.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_BUILD = ("torch", "torch_xla", "libtpu", "libtpu-nightly")


class Report(BaseModel):
    verdict: str
    rows: list[Row]
    candidate: Measured
    baseline: Measured | None
    preflight: list[Finding]
    command: str

    def redacted(self) -> "Report":
        return Report.model_validate(_printable(redact_json(self.model_dump())))

    @property
    def tally(self) -> str:
        return tally(self.rows)

    @property
    def subject(self) -> str:
        found = self.candidate.environment
        if not found.devices:
            return f"Suite {self.candidate.suite}"
        kind = f"{found.device.upper()} {found.chip or ''}".strip()
        where = f"Suite {self.candidate.suite} on {plural(found.devices, f'{kind} device')}"
        sides = [side for side in (self.candidate, self.baseline) if side]
        releases = [side.environment.packages.get("torch_xla", "absent") for side in sides]
        return f"{where}, torch_xla {' against '.join(releases)}"

    @property
    def notable(self) -> list[Row]:
        """List the rows but for counts that equal the baseline's, which say little."""
        quiet = (*COUNTS, "cpu_fallbacks")
        return [row for row in self.rows if row.verdict != "passed" or row.check not in quiet]

    @property
    def versions(self) -> dict[str, dict[str, str | None]]:
        ours = self.candidate.environment.versions
        theirs = self.baseline.environment.versions if self.baseline else {}
        return {
            name: {"baseline": theirs.get(name), "candidate": ours.get(name)}
            for name in ours | theirs
        }

    @property
    def version_diff(self) -> str:
        if not self.baseline:
            return ""
        changes = {
            name: f"{name} {pair['baseline'] or 'absent'} to {pair['candidate'] or 'absent'}"
            for name, pair in self.versions.items()
            if pair["baseline"] != pair["candidate"]
        }
        same = "Both sides have the same builds of torch, torch_xla and libtpu."
        parts = [] if changes.keys() & _BUILD else [same]
        return " ".join(parts + ([f"Changed: {'; '.join(changes.values())}."] if changes else []))


def command_line() -> str:
    """Return this command without `output`, so that repeating it replaces nothing."""
    words = [word for word in sys.argv[1:] if not word.startswith("output=")]
    return f"python -m harness {shlex.join(words)}"


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_printable(item) for item in value]
    return _UNPRINTABLE.sub("\ufffd", value) if isinstance(value, str) else value
