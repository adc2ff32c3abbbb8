"""A whole suite, in the candidate's environment and perhaps in a baseline's too."""

import argparse
import hashlib
import socket
import sys
from datetime import datetime, timezone
from pathlib import Path

from harness.console import say
from harness.findings import Finding
from harness.launch.overlay import overlay_python
from harness.placement import Placement
from harness.preflight import report
from harness.preflight.facts.interpreter import inspect_interpreter
from harness.qualify.config import PREFLIGHT, QualifyConfig
from harness.qualify.measured import Environment, Measured
from harness.qualify.reports.report import command_line
from harness.qualify.runner import CommandRunner
from harness.qualify.stored import Side
from harness.qualify.trial import Trial
from harness.qualify.verdicts import Row, of_exit_code


class Campaign:
    """A campaign runs the suite in one environment."""

    def __init__(
        self, config: QualifyConfig, placement: Placement, folder: Path, python: str | None
    ) -> None:
        assert config.suite
        self._config, self._suite = config, config.suite
        self._began = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._findings: list[Finding] = []
        self._preflight = Row(case=PREFLIGHT, check="run", verdict="skipped")
        theirs = inspect_interpreter(python) if python else None
        shown = theirs.executable if theirs else sys.executable
        started = overlay_python(theirs) if theirs and shown != sys.executable else shown
        self.runner = CommandRunner(started, folder, _hydra_flags(), shown)
        self.runner.journals_failures = not placement.hosts
        root = config.train.checkpoint_root
        # The same on all hosts of a slice, which runs one suite at a time, and on no other.
        owner = hashlib.sha256(repr(placement.hosts or socket.gethostname()).encode()).hexdigest()
        shared = root and f"{root}/qualify-{owner[:12]}/{folder.name}"
        self.trials = [
            Trial(name, case, self.runner, placement, shared)
            for name, case in config.cases().items()
        ]

    @property
    def environment(self) -> Environment:
        return Environment(**self.runner.environment)

    def preflight(self) -> Row:
        arguments = self._config.changed_keys()
        run = self.runner.run(PREFLIGHT, "doctor", arguments, self._suite.deadline_s)
        self.runner.environment = run.result.get("environment", {})
        self._findings = [Finding(**finding) for finding in run.result.get("preflight", [])]
        report.show(self._findings, everything=False)
        self._preflight = Row(
            case=PREFLIGHT,
            check="run",
            verdict=of_exit_code(run.code),
            detail=run.message or report.tally(self._findings),
            seconds=run.seconds,
        )
        for trial in self.trials if run.code else ():
            trial.skip_reason = "The preflight failed."
        return self._preflight

    def side(self) -> Side:
        """Return what this environment has measured so far."""
        measured = Measured(
            suite=self._suite.name,
            made=self._began,
            command=command_line(),
            environment=self.environment,
            cases={trial.name: trial.metrics() for trial in self.trials if trial.passed},
        )
        rows = [self._preflight, *(row for trial in self.trials for row in trial.rows())]
        return Side(measured, rows, self._findings)


def run_trials(candidate: Campaign, baseline: Campaign | None) -> None:
    """Repeats go round the cases, so that a slow minute of the machine is shared among them.

    Two environments alternate in going first, which cancels a steady drift.
    """
    sides = [(candidate, "")] + ([(baseline, ", baseline")] if baseline else [])
    while any(trial.wants_a_run for campaign, _ in sides for trial in campaign.trials):
        for index in range(len(candidate.trials)):
            for campaign, note in sides:
                if (trial := campaign.trials[index]).wants_a_run:
                    run = trial.run_once()
                    count = f"run {len(trial.runs)} of {trial.case.repeats}{note}"
                    show_progress(f"{trial.name} ({count})", of_exit_code(run.code), run.seconds)
        sides.reverse()
    for trial in candidate.trials:
        for check in trial.case.checks if trial.passed else ():
            row = trial.check(check)
            show_progress(row.name, row.verdict, row.seconds)


def show_progress(name: str, verdict: str, seconds: float) -> None:
    say(f"{name}: {verdict}, {seconds:.0f} s", "dim")


def _hydra_flags() -> list[str]:
    """A user's suite may use the recipes that lie beside it."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", "-cd")
    folder = parser.parse_known_args()[0].config_dir
    return ["--config-dir", folder] if folder else []
