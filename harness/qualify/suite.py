"""The keys of a suite. Their meanings are in docs/qualify.md."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, model_validator

from harness.config.schema import Count, Seconds, Section, Text, Texts

Check = Literal["eager", "resume", "onnx"]
Share = Annotated[float, Field(ge=0)]
# It becomes the name of a folder.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]

PREFLIGHT = "preflight"
DEFAULT_DRIFT = 0.01


class Workload(Section):
    args: Texts = Field([])
    steps: Count | None = None
    batch_per_device: Count | None = None


class Case(Workload):
    # Its arguments are added, and its numbers replace the case's.
    on_cpu: Workload = Workload()
    checks: list[Check] = Field([])
    expect: dict[str, JsonValue] = Field({})
    # Default: by the kind of device.
    parity: Share | None = None
    drift: Share = DEFAULT_DRIFT
    single_host: bool = False
    # Default: the suite's.
    repeats: Count | None = None
    deadline_s: Seconds | None = None

    @model_validator(mode="after")
    def _can_save_halfway(self) -> "Case":
        if self.saves and min(self.steps or 0, self.on_cpu.steps or 2) < 2:
            raise ValueError("the checks resume and onnx need `steps`, of at least 2")
        return self

    @property
    def saves(self) -> bool:
        return bool({"resume", "onnx"} & set(self.checks))

    def workload(self, device: str) -> Workload:
        other = self.on_cpu if device == "cpu" else Workload()
        return Workload(
            args=self.args + other.args,
            steps=other.steps or self.steps,
            batch_per_device=other.batch_per_device or self.batch_per_device,
        )


class Suite(Section):
    name: Text
    # A suite that builds on another drops one of its cases with null.
    cases: dict[Name, Case | None]
    # For every case, before its own.
    args: Texts = Field([])
    repeats: Count = 1
    deadline_s: Seconds = 1800

    @model_validator(mode="after")
    def _has_cases(self) -> "Suite":
        if not any(self.cases.values()):
            raise ValueError("a suite needs at least one case")
        if PREFLIGHT in self.cases:
            raise ValueError(f"every suite starts with `{PREFLIGHT}`, so no case can be named so")
        return self
