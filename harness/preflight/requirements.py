"""What installed packages require of each other, and which versions would satisfy them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from harness.preflight.facts.packages import Installed, Package


@dataclass(frozen=True)
class Demand:
    by: Package
    wanted: Requirement
    # For a requirement of an extra, the demand that asked for that extra.
    through: "Demand | None" = None

    def __str__(self) -> str:
        asker = f"{self.through}, which" if self.through else self.by
        extras = f"[{','.join(sorted(self.wanted.extras))}]" if self.wanted.extras else ""
        return f"{asker} needs {self.wanted.name}{extras}{self.wanted.specifier}"


def accepts(specifier: SpecifierSet, package: Package) -> bool:
    if package.parsed is None:
        # Only `===` can compare with a version that breaks the standard.
        return all(one.version == package.version for one in specifier if one.operator == "===")
    return specifier.contains(package.parsed, prereleases=True)


def demands(
    installed: Installed, markers: dict[str, str], roots: Iterable[str]
) -> Iterator[Demand]:
    """Those of the roots, and of everything that they require, with the extras asked for."""
    queue = [(str(canonicalize_name(name)), "") for name in roots]
    askers: dict[tuple[str, str], Demand | None] = dict.fromkeys(queue)
    for name, extra in queue:
        package = installed.active.get(name)
        if not package:
            continue
        for wanted in package.requirements(markers, extra):
            optional = extra and "extra" in str(wanted.marker)
            yield (demand := Demand(package, wanted, askers[name, extra] if optional else None))
            further = {(wanted.name, option) for option in ("", *wanted.extras)} - askers.keys()
            askers |= dict.fromkeys(further, demand)
            queue += sorted(further)


def demands_by_name(installed: Installed, markers: dict[str, str]) -> dict[str, list[Demand]]:
    grouped: dict[str, dict[str, Demand]] = defaultdict(dict)
    for demand in demands(installed, markers, installed.active):
        grouped[demand.wanted.name].setdefault(str(demand), demand)
    return {name: list(group.values()) for name, group in grouped.items()}


def combined(group: Iterable[Demand]) -> SpecifierSet:
    return SpecifierSet(",".join(str(demand.wanted.specifier) for demand in group))


def named_version(specifier: SpecifierSet) -> Version | None:
    """The newest bound that lies in the range. Someone wrote it down, so it likely exists."""
    return max(specifier.filter(_bounds(specifier), prereleases=True), default=None)


def is_satisfiable(specifier: SpecifierSet) -> bool:
    """A range that holds any version holds 0, one of its bounds, or a version just above one."""
    candidates = [Version("0")]
    for bound in _bounds(specifier):
        release = [*bound.release, 0, 0, 0]
        # The next numbers too, to step over an excluded series such as `!=4.21.*`.
        steps = [[*release[:length], release[length] + 1] for length in range(len(release))]
        candidates += [bound, *(Version(".".join(map(str, step))) for step in steps)]
    return any(specifier.contains(version, prereleases=True) for version in candidates)


def _bounds(specifier: SpecifierSet) -> Iterator[Version]:
    for one in specifier:
        with suppress(InvalidVersion):
            yield Version(one.version.removesuffix(".*"))
