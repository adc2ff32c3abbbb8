"""Pins files, in pip's constraints format."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from harness.errors import ConfigError, InputError
from harness.preflight.facts.packages import Installed

_HEADER = "# Every package that `harness doctor` found"
_LARGEST_FILE = 4 << 20
_INCLUDE = re.compile(r"(?:-[cr]\s*|--(?:constraint|requirement)[\s=]+)(\S.*)")
# `pip freeze` writes these for what was installed from a folder, with no name to look up.
_UNNAMED = re.compile(r"[\w+]+://|\.{0,2}/")


@dataclass(frozen=True)
class Pins:
    path: Path
    requirements: list[Requirement]
    # Whether `doctor` wrote it, so that a package which it does not list is drift too.
    is_complete: bool

    def applying(self, markers: dict[str, str]) -> list[Requirement]:
        try:
            return [
                pin for pin in self.requirements if not pin.marker or pin.marker.evaluate(markers)
            ]
        except (ValueError, KeyError) as error:
            raise InputError(f"{self.path} has a marker that cannot be judged: {error}") from error


def read_pins(path: Path) -> Pins:
    return Pins(path, list(_requirements(path, set())), _text(path).startswith(_HEADER))


def write_pins(path: Path, installed: Installed, python: str) -> int:
    """Returns the number of packages."""
    lines = [
        f"{name}{'==' if package.parsed else '==='}{package.version}"
        for name, package in sorted(installed.active.items())
    ]
    header = f"{_HEADER}, for Python {python}. Hold to them with preflight.pins=FILE."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([header, *lines, ""]), encoding="utf-8")
    except OSError as error:
        raise ConfigError(
            f"The pins cannot be written to {path}: {error.strerror}. Choose another file."
        ) from error
    return len(lines)


def _requirements(path: Path, seen: set[Path]) -> Iterator[Requirement]:
    lines = list(_logical_lines(_text(path)))
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    for number, line in lines:
        if included := _INCLUDE.fullmatch(line):
            yield from _requirements(path.parent / included[1], seen)
        elif not line.startswith("-") and not _UNNAMED.match(line):
            try:
                # Options such as --hash may follow the requirement.
                wanted = Requirement(re.split(r"\s--", line)[0])
            except InvalidRequirement as error:
                raise InputError(
                    f"{path}, line {number}: {line[:80]!r} is no constraint. Write name==version."
                ) from error
            wanted.name = canonicalize_name(wanted.name)
            yield wanted


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(
            f"The pins file {path} cannot be read: {error.strerror}. "
            "Write one with `harness doctor write_pins=FILE`."
        ) from error
    if len(content) > _LARGEST_FILE:
        raise InputError(f"{path} is over 4 MB, too large for a pins file. Check preflight.pins.")
    # pip reads UTF-16 too, which is what `pip freeze > FILE` writes in PowerShell.
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments, and with continued lines joined."""
    parts: list[str] = []
    for number, physical in enumerate([*text.splitlines(), ""], 1):
        line = re.split(r"(?:^|\s)#", physical)[0].strip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := " ".join(parts).strip():
                yield number - len(parts) + 1, joined
            parts = []
