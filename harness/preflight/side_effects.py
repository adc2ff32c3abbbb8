"""What following a fix would break, so that no fix keeps quiet about it."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from harness.findings import Finding
from harness.preflight.checks.base import listed
from harness.preflight.facts.host import Facts
from harness.preflight.requirements import Demand, accepts, demands_by_name, is_satisfiable

# As `CheckCase` writes them. Reading the fix itself means that no check can forget to ask.
_COMMAND = re.compile(r"-m pip (install|uninstall)((?: (?:'[^']+'|[\w.=+-]*\w))+)")


def with_side_effects(finding: Finding, facts: Facts) -> Finding:
    commands = [(verb, list(_requirements(words))) for verb, words in _COMMAND.findall(finding.fix)]
    if not commands:
        return finding
    demands = demands_by_name(facts.installed, facts.python.markers)
    put_back = {one.name for verb, named in commands if verb == "install" for one in named}
    broken = {
        str(demand): None
        for verb, named in commands
        for one in named
        for demand in demands.get(one.name, ())
        if demand.by.name not in {other.name for other in named} and _is_met(demand, facts)
        if (
            one.name not in put_back
            if verb == "uninstall"
            else not is_satisfiable(one.specifier & demand.wanted.specifier)
        )
    }
    if not broken:
        return finding
    note = (
        f"That breaks what is installed: {listed(broken)}. Move those to matching releases too, or "
        "use a new virtual environment"
    )
    return replace(finding, fix=f"{finding.fix.rstrip('.')}. {note}")


def _requirements(words: str) -> Iterator[Requirement]:
    for word in shlex.split(words):
        with suppress(InvalidRequirement):
            wanted = Requirement(word)
            wanted.name = canonicalize_name(wanted.name)
            yield wanted


def _is_met(demand: Demand, facts: Facts) -> bool:
    have = facts.package(demand.wanted.name)
    return have is not None and accepts(demand.wanted.specifier, have)
