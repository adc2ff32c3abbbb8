"""The static preflight: gather the facts, place the job, run every check."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import __version__
from harness.config.job import JobConfig, Needs
from harness.placement import Placement
from harness.preflight.catalogue import STATIC_CHECKS
from harness.preflight.checks.base import Case
from harness.preflight.facts.host import Facts, gather, gather_claims
from harness.preflight.findings import Finding
from harness.preflight.pins import read_pins
from harness.preflight.placing import place
from harness.preflight.report import apply_skips

# By import name, as users know them. The hosts of a pod must agree on these.
_RECORDED_PACKAGES = (
    "torch",
    "torch_xla",
    "libtpu",
    "libtpu-nightly",
    "jax",
    "jaxlib",
    "numpy",
    "torchvision",
)


@dataclass(frozen=True)
class Examination:
    findings: list[Finding]
    placement: Placement
    environment: dict[str, Any]
    facts: Facts


def examine(config: JobConfig, python: str | None = None) -> Examination:
    """Examine this host with our own interpreter, or with the one at the path `python`."""
    pins = read_pins(Path(config.preflight.pins)) if config.preflight.pins else None
    facts = gather(config.preflight, python)
    placement = place(config, facts)
    config = config.placed(placement)
    recipe = config.recipe
    needs = recipe.needs(config, placement) if recipe else Needs()
    claims = gather_claims(placement, facts.xrt, [Path(config.output), *needs.disk_bytes])
    case = Case(
        config=config, facts=facts, placement=placement, needs=needs, claims=claims, pins=pins
    )
    findings = [finding for check in STATIC_CHECKS for finding in check.run(case)]
    findings += recipe.check(config, placement) if recipe else []
    return Examination(
        apply_skips(findings, config.preflight.skip), placement, _environment(case), facts
    )


def _environment(case: Case) -> dict[str, Any]:
    facts, placement = case.facts, case.placement
    names = dict.fromkeys((*_RECORDED_PACKAGES, *case.needs.packages))
    packages = {name: facts.package(name) for name in names}
    return {
        "python": str(facts.python.version),
        "executable": facts.python.executable,
        "harness": __version__,
        "packages": {name: package.version for name, package in packages.items() if package},
        "revisions": {
            name: revision
            for name in ("torch", "torch_xla")
            if (package := packages[name]) and (revision := package.revision(name))
        },
        "glibc": facts.python.glibc,
        "host": socket.gethostname(),
        "runtime": "xrt" if case.on_xrt else "pjrt" if case.on_xla else "eager",
        "device": placement.device,
        "chip": placement.chip,
        "accelerator_type": facts.topology.accelerator.text if facts.topology else None,
        "devices": placement.devices,
        "hosts": placement.host_count,
    }
