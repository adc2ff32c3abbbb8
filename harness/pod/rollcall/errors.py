"""How a pod fails as a whole."""

from harness.errors import PreflightError, WorkerError
from harness.findings import Finding


class RollCallError(PreflightError):
    """The hosts cannot run together. `host` is the one at fault."""

    def __init__(self, findings: list[Finding], host: str | None) -> None:
        problems = [
            f"{finding.found}\nfix: {finding.fix}"
            for finding in findings
            if finding.status == "fail"
        ]
        super().__init__("\n".join(problems), host=host, phase="roll call")
        self.findings = findings


class HostLost(WorkerError):
    """A host is gone while the others still need it."""
