"""Loads the signatures. docs/explain.md describes their fields."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from harness.explain.phrases import Phrase

_HERE = Path(__file__).parent


class Tier(IntEnum):
    CAUSE = 0
    # The part that is at fault, such as the compiler, and not what provoked it.
    PART = 1
    # A real failure with many possible causes, such as a segmentation fault.
    SYMPTOM = 2
    # What one process says because another has failed.
    ECHO = 3
    # Healthy jobs print it too.
    WARNING = 4
    # It makes a job slow, and does not end it.
    SLOW = 5


@dataclass(frozen=True, eq=False)
class Signature:
    id: str
    tier: Tier
    cause: str
    fix: str
    match: tuple[Phrase, ...]
    unless: tuple[Phrase, ...]
    after: tuple[Phrase, ...]
    until: tuple[Phrase, ...]
    any_level: bool
    frames: tuple[Phrase, ...] = ()
    unless_raised_in: tuple[Phrase, ...] = ()
    lasting: bool = False


@cache
def signatures() -> tuple[Signature, ...]:
    """Of two that match one line, the earlier has it. Those that test frames are more specific."""
    loaded = [
        _signature(**entry)
        for path in sorted((_HERE / "signatures").glob("*.yaml"))
        for entry in _load(path)
    ]
    return tuple(sorted(loaded, key=lambda signature: (signature.tier, not signature.frames)))


@cache
def guesses() -> tuple[Signature, ...]:
    return tuple(_signature(**entry) for entry in _load(_HERE / "guesses.yaml"))


@cache
def harmless() -> tuple[Phrase, ...]:
    return tuple(map(Phrase, _load(_HERE / "harmless.yaml")))


def _load(path: Path) -> Any:
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _signature(*, tier: str = "cause", any_level: bool = False, **fields: Any) -> Signature:
    for name in ("match", "unless", "after", "until", "frames", "unless_raised_in"):
        fields[name] = tuple(map(Phrase, fields.get(name, ())))
    if tier in ("warning", "slow"):
        any_level = fields["lasting"] = True
    return Signature(tier=Tier[tier.upper()], any_level=any_level, **fields)
