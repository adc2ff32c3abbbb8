"""Finds logs, and reads one of any size in blocks, without what terminals and JSON added."""

import gzip
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TextIO

from harness.explain.phrases import fold, vocabulary

BLOCK = 1 << 18
# How far around a match its line is read. Blocks overlap where a line is longer than they are.
REACH = 2000
_OVERLAP = 8 * REACH

_ESCAPE = re.compile(r'\\(?:\\{0,7}(?:([nrt"])|u00([0-7][0-9a-fA-F])|x(1b)))')
# An escaped line end separates lines without counting as one, as a progress bar's return does.
_UNESCAPED = {"n": "\r", "r": "\r", "t": " ", '"': '"'}
_ANSI = re.compile(r"\x1b(?:\[[0-?]{0,40}[@-~])?")
# Pasting drops the escape character and leaves the rest.
_PASTED_COLOUR = re.compile(r"\[[0-9][0-9;]{0,20}m(?!s\b|in\b|\])")
# train.log, train.log.1.gz, slurm-7.out, stderr, log_0, and glog's tpu_driver.HOST.log.INFO.DATE.
_LOG_NAME = re.compile(
    r"\.(log|out|err|txt|jsonl|info|warning|error|fatal)\b(?!\.tfevents)|std(out|err)|^logs?(\b|_)",
    re.IGNORECASE,
)


@dataclass
class Block:
    text: str
    # Of the first line, counted as `grep -n` does.
    line_number: int
    # Matches outside these offsets belong to a neighbour, which sees more of their line.
    start: int
    stop: int

    @cached_property
    def folded(self) -> bytes:
        return fold(self.text)

    @cached_property
    def words(self) -> set[bytes]:
        return vocabulary(self.folded)

    def line_around(self, offset: int) -> tuple[int, int]:
        low, high = max(0, offset - REACH), min(len(self.text), offset + REACH)
        end = self.folded.find(b"\n", offset, high)
        return max(low, self.folded.rfind(b"\n", low, offset) + 1), high if end < 0 else end

    def part(self, start: int, end: int) -> "Block":
        return Block(self.text[start:end], 1, 0, end - start)

    def line_number_at(self, offset: int) -> int:
        return self.line_number + self.text.count("\n", 0, offset)


def find_logs(folder: Path) -> list[Path]:
    """All of a run's `logs/`. Elsewhere only files named like logs, so never weights or data."""
    if (folder / "logs").is_dir() and (folder / "result.json").exists():
        folder /= "logs"
    logs = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        logs += [
            Path(parent, name) for name in names if _LOG_NAME.search(name) or folder.name == "logs"
        ]
    # is_file leaves out pipes, which would block, and dangling links.
    return sorted(log for log in logs if log.is_file())


def open_log(source: Path | int) -> TextIO:
    """Open a file, or a descriptor, which stays open afterwards."""
    if isinstance(source, Path) and source.suffix == ".gz":
        return gzip.open(source, "rt", encoding="utf-8-sig", errors="replace", newline="")
    owned = isinstance(source, Path)
    return open(source, encoding="utf-8-sig", errors="replace", newline="", closefd=owned)


def read_blocks(stream: TextIO) -> Iterator[Block]:
    carried, line_number, start = "", 1, 0
    while fresh := stream.read(BLOCK):
        raw = carried + fresh
        end = max(raw.rfind("\n"), raw.rfind("\r")) + 1
        if len(raw) - end > BLOCK:
            text, carried = _clean(raw), raw[-_OVERLAP:]
            yield Block(text, line_number, start, len(text) - REACH)
            start = REACH
        elif end:
            text, carried = _clean(raw[:end]), raw[end:]
            yield Block(text, line_number, start, len(text))
            start = 0
        else:
            carried = raw
        line_number += raw.count("\n")
    text = _clean(carried)
    yield Block(text, line_number, start, len(text))


def _clean(text: str) -> str:
    text = _ESCAPE.sub(_unescape, text.replace("\0", ""))
    return _PASTED_COLOUR.sub("", _ANSI.sub("", text))


def _unescape(escape: re.Match[str]) -> str:
    letter, code = escape[1], escape[2] or escape[3]
    return _UNESCAPED[letter] if letter else chr(int(code, 16)).replace("\n", "\r")
