"""The keys of `qualify` and `compare`. Their meanings are in `conf/`."""

import sys
from pathlib import Path
from typing import Any

from pydantic import model_validator

from harness.config.compose import compose
from harness.config.errors import suggest
from harness.config.job import JobConfig
from harness.config.keys import dotted, override
from harness.config.schema import CommandConfig, Count, Text, Texts
from harness.qualify.suite import Case, Suite

_PASSED_ON = {"seed", "runtime", "preflight", "watchdog", "train"}


class Judging(CommandConfig):
    baseline: Text | None
    save_baseline: Text | None
    strict: bool

    def refuse_as_output(self, key: str, place: str | None) -> None:
        """Here, because a command that gets past its config replaces result.json."""
        output = Path(self.output).resolve()
        if place and Path(place).expanduser().resolve() in (output, output / "result.json"):
            raise ValueError(f"output would replace the result in {key}. Choose another folder")

    @model_validator(mode="after")
    def _spares_the_baseline(self) -> Any:
        self.refuse_as_output("baseline", self.baseline)
        return self


class CompareConfig(Judging):
    candidate: Text

    @model_validator(mode="after")
    def _spares_the_candidate(self) -> "CompareConfig":
        self.refuse_as_output("candidate", self.candidate)
        return self


class QualifyConfig(Judging, JobConfig):
    suite: Suite | None = None
    only: Texts
    repeats: Count | None
    python: Text | None
    baseline_python: Text | None

    trailing_key = None

    @model_validator(mode="after")
    def _is_one_job(self) -> "QualifyConfig":
        if self.recipe:
            raise ValueError("qualify takes suite=NAME, whose cases name their recipes")
        if self.suite is None:
            raise ValueError("Choose a suite: suite=smoke, suite=release, or your own")
        if self.baseline and self.baseline_python:
            raise ValueError("Give baseline or baseline_python, not both")
        names = [name for name, case in self.suite.cases.items() if case]
        for name in self.only:
            if name not in names:
                raise ValueError(f"only: no case is named '{name}'. {suggest(name, names)}")
        return self

    def cases(self) -> dict[str, Case]:
        """With the suite's defaults and the user's keys filled in. A case's own keys come last."""
        assert self.suite
        # The suite's preflight has probed. A cache would hide compiles, and a restart a crash.
        given = ["preflight.probe=false", "runtime.compile_cache=false", "watchdog.restarts=0"]
        shared = [*self.suite.args, *self.changed_keys(), *given]
        return {
            name: case.model_copy(
                update={
                    "args": [*shared, *case.args],
                    "repeats": self.repeats or case.repeats or self.suite.repeats,
                    "deadline_s": case.deadline_s or self.suite.deadline_s,
                }
            )
            for name, case in self.suite.cases.items()
            if case and name in (self.only or [name])
        }

    def changed_keys(self) -> list[str]:
        """Those of a run that were typed or differ from its defaults, as arguments."""
        typed = {word.lstrip("+").partition("=")[0] for word in sys.argv[1:]}
        defaults = dotted(compose("config", JobConfig, []).model_dump(include=_PASSED_ON))
        ours = dotted(self.model_dump(include=_PASSED_ON))
        return [
            override(key, value)
            for key, value in ours.items()
            if key in typed or value != defaults[key]
        ]
