"""Holds logs against the signatures, and ranks what matches."""

import io
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from harness.explain.catalogue import Signature, Tier, signatures
from harness.explain.matching import first_match, first_with, last_unknown_error, lines_with, quote
from harness.explain.reader import Block, open_log, read_blocks

# The last two come from a damaged .gz file.
READ_ERRORS = (OSError, EOFError, zlib.error)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    line: str
    line_number: int
    file: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line_number}" if self.file else f"line {self.line_number}"


@dataclass(frozen=True, kw_only=True)
class Cause(Evidence):
    id: str
    cause: str
    fix: str
    echo: bool = False


class _Position(NamedTuple):
    log: int
    block: int
    # Where the line starts in its block.
    offset: int


class Diagnosis:
    """What the logs read so far show. It keeps one line for each signature, and no more."""

    def __init__(self) -> None:
        # The last line that looks like an error and that no signature knows.
        self.last_error: Evidence | None = None
        self.empty = True
        self._logs = 0
        self._found: dict[Signature, tuple[_Position, Cause]] = {}
        # Where a signature's `after` was first seen in each of the last two logs that have it.
        self._preceded: dict[Signature, list[_Position]] = {}

    def read(self, stream: TextIO, file: str | None = None) -> None:
        self._logs += 1
        for index, block in enumerate(read_blocks(stream)):
            self.empty = self.empty and not block.text.strip()
            for signature in signatures():
                self._note_precedent(signature, block, index)
                self._look_for(signature, block, index, file)
            if error := last_unknown_error(block):
                line, number = quote(block.text[slice(*error)]), block.line_number_at(error[0])
                self.last_error = Evidence(line=line, line_number=number, file=file)

    def read_file(self, path: Path) -> None:
        with open_log(path) as stream:
            self.read(stream, str(path))

    @property
    def causes(self) -> list[Cause]:
        """By tier and then in the order of the logs, since the first fault brings on the rest."""
        return [cause for tier, cause in self._ranked() if tier != Tier.WARNING]

    @property
    def warnings(self) -> list[Cause]:
        return [cause for tier, cause in self._ranked() if tier == Tier.WARNING]

    @property
    def specific(self) -> bool:
        """Whether a fault is named, and not only its symptoms or echoes."""
        return any(tier == Tier.CAUSE for tier, _ in self._ranked())

    def _note_precedent(self, signature: Signature, block: Block, index: int) -> None:
        seen = self._preceded.setdefault(signature, [])
        if (not seen or seen[-1].log != self._logs) and (
            line := first_with(signature.after, block)
        ):
            seen[:] = [*seen[-1:], _Position(self._logs, index, line.start)]

    def _look_for(self, signature: Signature, block: Block, index: int, file: str | None) -> None:
        if signature not in self._found and not first_match(signature, block, 0):
            return
        recoveries = (line.end for phrase in signature.until for line in lines_with(phrase, block))
        recovered = max(recoveries, default=0)
        if signature in self._found:
            if not recovered or self._found[signature][0].log != self._logs:
                return
            del self._found[signature]
        if line := first_match(signature, block, recovered):
            cause = Cause(
                id=signature.id,
                cause=signature.cause,
                fix=signature.fix,
                echo=signature.tier == Tier.ECHO,
                line=quote(block.text[line.start : line.end], line.phrase.pattern),
                line_number=block.line_number_at(line.start),
                file=file,
            )
            self._found[signature] = _Position(self._logs, index, line.start), cause

    def _ranked(self) -> list[tuple[Tier, Cause]]:
        by_line: dict[_Position, tuple[Tier, _Position, Cause]] = {}
        for signature in signatures():
            if signature not in self._found:
                continue
            position, cause = self._found[signature]
            # Two logs have no order between them.
            if not signature.after or any(
                seen.log != position.log or seen <= position for seen in self._preceded[signature]
            ):
                by_line.setdefault(position, (signature.tier, position, cause))
        return [(tier, cause) for tier, _, cause in sorted(by_line.values())]


def diagnose_files(paths: Iterable[Path]) -> list[Cause]:
    """The likely first cause first, echoes last. What cannot be read is skipped."""
    diagnosis = Diagnosis()
    for path in paths:
        with suppress(*READ_ERRORS):
            diagnosis.read_file(path)
    return diagnosis.causes


def diagnose_text(text: str) -> list[Cause]:
    diagnosis = Diagnosis()
    diagnosis.read(io.StringIO(text, newline=""))
    return diagnosis.causes


def describe(cause: Cause) -> str:
    label = "echo of another failure" if cause.echo else "likely cause"
    return f"{label}: {cause.cause}\n  {cause.place}: {cause.line}\n  fix: {cause.fix}"
