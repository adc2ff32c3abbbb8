"""What a check says."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Finding:
    id: str
    status: Status
    found: str
    why: str = ""
    # A command or an edit. Every warning and failure has one.
    fix: str = ""
