"""Holds logs against the signatures, and ranks what matches."""

import io
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from harness.preflight.logs.catalogue import Rank, Signature, signatures
from harness.preflight.logs.lines import ERROR_LOOKING, is_quiet, is_source, quote
from harness.preflight.logs.phrases import Phrase
from harness.preflight.logs.reader import Block, open_log, read_blocks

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
                self._look_for(signature, block, index, file)
            self.last_error = _last_unknown_error(block, file) or self.last_error

    def read_file(self, path: Path) -> None:
        with open_log(path) as stream:
            self.read(stream, str(path))

    @property
    def causes(self) -> list[Cause]:
        """By rank and then in the order of the logs, since the first fault brings on the rest."""
        return [cause for rank, cause in self._ranked() if rank != Rank.WARNING]

    @property
    def warnings(self) -> list[Cause]:
        return [cause for rank, cause in self._ranked() if rank == Rank.WARNING]

    def _look_for(self, signature: Signature, block: Block, index: int, file: str | None) -> None:
        if signature.after:
            seen = self._preceded.setdefault(signature, [])
            if not seen or seen[-1].log != self._logs:
                starts = [
                    start
                    for phrase in signature.after
                    if (start := next(_lines_with(phrase, block), (None,))[0]) is not None
                ]
                if starts:
                    seen[:] = [*seen[-1:], _Position(self._logs, index, min(starts))]
        if signature in self._found or not (first := _first_match(signature, block)):
            return
        start, end, phrase = first
        self._found[signature] = (
            _Position(self._logs, index, start),
            Cause(
                id=signature.id,
                cause=signature.cause,
                fix=signature.fix,
                echo=signature.rank == Rank.ECHO,
                line=quote(block.text[start:end], phrase.pattern),
                line_number=block.line_number_at(start),
                file=file,
            ),
        )

    def _ranked(self) -> list[tuple[Rank, Cause]]:
        by_line: dict[_Position, tuple[Rank, _Position, Cause]] = {}
        for signature in signatures():
            if signature not in self._found:
                continue
            position, cause = self._found[signature]
            # Two logs have no order between them.
            if not signature.after or any(
                seen.log != position.log or seen <= position for seen in self._preceded[signature]
            ):
                by_line.setdefault(position, (signature.rank, position, cause))
        return [(rank, cause) for rank, _, cause in sorted(by_line.values())]


def diagnose_files(paths: Iterable[Path]) -> list[Cause]:
    """The likely first cause first, echoes last. What cannot be read is passed over."""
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


def _lines_with(phrase: Phrase, block: Block) -> Iterator[tuple[int, int, int]]:
    """The start of each line, the end of the phrase in it, and its own end."""
    offset = block.start if phrase.words <= block.words else block.stop
    while offset < block.stop and (found := phrase.pattern.search(block.folded, offset)):
        if found.start() >= block.stop:
            return
        start, offset = block.line_around(found.start())
        if not is_source(block.text[start : found.end()]):
            yield start, found.end(), offset


def _first_match(signature: Signature, block: Block) -> tuple[int, int, Phrase] | None:
    firsts = []
    for phrase in signature.match:
        for start, matched, end in _lines_with(phrase, block):
            if (signature.any_level or not is_quiet(block.text[start:matched])) and not any(
                harmless.pattern.search(block.folded, start, end) for harmless in signature.unless
            ):
                firsts.append((start, end, phrase))
                break
    return min(firsts, key=lambda first: first[0], default=None)


def _last_unknown_error(block: Block, file: str | None) -> Evidence | None:
    # A fixed number of candidates, so that a flood of known errors costs no more than other text.
    for found in reversed(deque(ERROR_LOOKING.finditer(block.text, block.start, block.stop), 100)):
        start, end = block.line_around(found.start())
        line = block.text[start:end]
        if is_source(line) or is_quiet(block.text[start : found.end()]):
            continue
        alone = Block(line, 1, 0, len(line))
        phrases = (phrase for signature in signatures() for phrase in signature.match)
        if not any(p.words <= alone.words and p.pattern.search(alone.folded) for p in phrases):
            return Evidence(line=quote(line), line_number=block.line_number_at(start), file=file)
    return None
