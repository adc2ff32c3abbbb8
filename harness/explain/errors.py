"""Parses the errors of a log, and tells them from its progress and from prose around it."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

from harness.explain.reader import Block

# Of each end of a block, so that a flood of errors costs little more than other text.
_CANDIDATES = 40
_MESSAGE_LINES = 30
_MOST_FRAMES = 200

# Literal starts keep these fast on a large log.
_HINT = re.compile(
    r"E(?:rror|xception)\b|F(?:\d{4} | \S+\.(?:cc|cpp|h):|atal Python)"
    r"|S(?:topIteration|IG[A-Z]{3,4}\b)|KeyboardInterrupt|Unsupported:|Failed:|core dumped"
    r"|what\(\):"
)
_EXCEPTION = re.compile(
    r"(?<![\w./`])(?P<type>(?:\w{1,40}\.){0,8}(?:(?:[A-Z_]\w{0,60})?(?:Error|Exception)"
    r"|StopIteration|KeyboardInterrupt|(?<=exc\.)Unsupported|[A-Z]\w{1,60}Failed))"
    r"(?::(?!:) ?|(?P<bare>\s*$))"
    r"|Exception in device=\w+:\d+: |\bwhat\(\): +"
)
_FATAL = re.compile(r"\bF\d{4} [\d:. ]+(?:\S+:\d+\] )?|\bF \S+:\d+\] ")
_SIGNAL = re.compile(
    r"\*\*\* SIG[A-Z]+|Fatal Python error: |(?:Aborted|fault|instruction|error) +\(core dumped\)"
)
_STATUS = re.compile(
    r"\b(?:CANCELLED|UNKNOWN|INVALID.ARGUMENT|DEADLINE.EXCEEDED|NOT.FOUND|ALREADY.EXISTS"
    r"|PERMISSION.DENIED|RESOURCE.EXHAUSTED|FAILED.PRECONDITION|ABORTED|OUT.OF.RANGE"
    r"|UNIMPLEMENTED|INTERNAL|UNAVAILABLE|DATA.LOSS|UNAUTHENTICATED)(?=: )",
    re.IGNORECASE,
)
# Python's, IPython's, and those of older IPython, Colab, rich and pytest.
_FRAME = re.compile(
    r'File "(?P<file>[^"\n]{1,300})", line (?P<line>\d{1,9})(?:,? in (?P<function>[\w<>.]+))?'
    r"|(?<![^\s\[])(?P<file2>[~/<\w][^\s:\]]{0,300}(?:\.py|>))(?:\]\(\S{0,60}\))?"
    r"(?::(?P<line2>\d{1,9})[,:]?)? in (?P<function2>[\w<>.]+)"
    r"|(?P<cell>Cell In ?\[\d+\]), line (?P<line3>\d{1,9})"
)
_NATIVE_PLACE = re.compile(r"(?<![\w./-])([\w./-]{1,200}\.(?:cc|cpp|h)):(\d{1,9})")
_MESSAGE_END = re.compile(r"^\W*$|```|\*\*\* |Traceback \(|File \"|Exception raised from|^frame #")
_HANDLED = "During handling of the above exception"
_SENTENCE = re.compile(r"(?:\b[a-z]+,? ){3}")
_PROSE = re.compile(
    r"^\W{0,4}#{1,6} [\w`]|\s#\d{2,6}\W*$|· (?:[Ii]ssue|[Pp]ull)"
    r"|/(?:issues|pull)/\d+\)"
    r"|\[(?:Bug|BUG)\]|^\W{0,4}(?:Related|Similar|See also|Duplicate|Title)\b|mentioned this"
    r"|^[^:]{0,200}\b(?:I|[Ww]e)(?:'m|'ve| am| are| get| got| have| had| see| saw| tried| also"
    r"| think| thought| ran| hit| was| were)\b"
)
_STAMP = re.compile(r"\d\d:\d\d:\d\d|\b(?:ERROR|FATAL|CRITICAL)\b|\[ *\d+\.\d{6}\]|\[rank\d+\]")
_PROGRESS_WORDS = (b"loss", b"step", b"epoch", b"iter", b"startup complete", b"200 ok")
_PROGRESS = re.compile(
    r"\b[Ll]oss\w{0,12}['\"]?\s?[:= ]\s?\d+\.\d|\b(?:step|iter|iteration|epoch)[ =:]{1,2}\d+\b"
    r"|\b(?:Step|Epoch)[ =:]{1,2}\d+ ?[/|,]|startup complete|\" 200 OK"
)
_NOT_PROGRESS = re.compile(r"(?i)error|fail|abort|%\||\w\(.*=")


class Frame(NamedTuple):
    file: str
    line: int | None
    function: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}, in {self.function}" if self.function else place


@dataclass(frozen=True, kw_only=True)
class LoggedError:
    """A raised exception, a fatal line of native code, or the report of a fatal signal."""

    kind: Literal["exception", "fatal", "signal"]
    type: str
    message: str
    # The text before it, back to the error before.
    traceback: str
    # Another exception was raised while the program dealt with this one.
    handled: bool
    # Its lines, and their offsets in the block that it was read from.
    lines: Block
    start: int
    end: int

    @property
    def status(self) -> str | None:
        """XLA's and gRPC's status code."""
        found = _STATUS.search(self.message)
        return found[0].upper().replace(" ", "_") if found else None

    @cached_property
    def frames(self) -> list[Frame]:
        """The deepest last. A fatal line has the place in native code that it names."""
        if self.kind == "fatal":
            places = _NATIVE_PLACE.findall(self.message)[:1]
            return [Frame(file, int(line), "") for file, line in places]
        return _frames(self.traceback) if self.kind == "exception" else []


def errors_in(block: Block) -> list[LoggedError]:
    hints = _HINT.finditer(block.text, block.start, block.stop)
    chosen = [*islice(hints, _CANDIDATES), *deque(hints, _CANDIDATES)]
    errors: list[LoggedError] = []
    for start, end in dict.fromkeys(block.line_around(hint.start()) for hint in chosen):
        if error := _parse(block, start, end, errors[-1].end if errors else 0):
            errors.append(error)
    return errors


def _parse(block: Block, start: int, end: int, previous: int) -> LoggedError | None:
    line = block.text[start:end]
    if not (found := _header(line)):
        return None
    traceback = block.text_before(start, previous).rpartition("Traceback (most recent")[2]
    kind: Literal["exception", "fatal", "signal"] = "signal"
    name, message = "", line
    if found.re is _EXCEPTION:
        kind, name, message = "exception", found["type"] or "", line[found.end() :]
        # Without a traceback these are a passing remark, or a logger's level.
        remark = found["bare"] is not None or _SENTENCE.search(line, 0, found.start())
        if found["bare"] is not None and re.search(r"[a-z] $", line[: found.start()]):
            # The end of a line of source, as in "may raise StopIteration".
            return None
        if (remark or name in ("Error", "Exception")) and not _FRAME.search(traceback[-600:]):
            return None
    elif found.re is _FATAL:
        kind = "fatal"
    last = end if kind == "signal" else _message_end(block, end, bool(message.strip()))
    return LoggedError(
        kind=kind,
        type=name,
        message=message + block.text[end:last],
        traceback=traceback,
        handled=_HANDLED in block.text[last : last + 600],
        lines=block.part(start, last),
        start=start,
        end=last,
    )


def _header(line: str) -> re.Match[str] | None:
    found = _FATAL.search(line) or _EXCEPTION.search(line) or _SIGNAL.search(line)
    quoted = found and (is_source(line) or is_prose(line) or "Warning:" in line[: found.start()])
    return None if quoted else found


def _message_end(block: Block, end: int, begun: bool) -> int:
    for _ in range(_MESSAGE_LINES):
        start = end + 1 + block.text.startswith("\r\n", end)
        if start >= len(block.text) or block.text[end] not in "\r\n":
            break
        after = block.line_around(start)[1]
        line = block.text[start:after]
        if line.strip() or begun:
            if _MESSAGE_END.search(line) or _header(line) or is_prose(line) or _is_progress(line):
                break
            begun = True
        end = after
    return end


def _frames(traceback: str) -> list[Frame]:
    return [
        Frame(
            found["file"] or found["file2"] or found["cell"],
            int(line) if (line := found["line"] or found["line2"] or found["line3"]) else None,
            found["function"] or found["function2"] or "",
        )
        for found in deque(_FRAME.finditer(traceback), _MOST_FRAMES)
    ]


# Tracebacks quote source, with messages that may never have been raised. Notebooks number it.
_SOURCE = re.compile(
    r"\braise \w[\w.]{0,80}\(|\bexcept \(?\w[\w.]{0,80}(?:Error|Exception)\b|\bexcept Exception\b"
    r"|\bwarn(?:ing)?\(f?[\"']|^\s*(?:assert|raise) \w"
    r"|^[> ]{0,8}(?:-{1,6}> ?\d{1,5} | {3,6}\d{1,5} (?![%|])|│ [❱ ] +\d{1,5} )"
)
_LONGEST_SOURCE = 400


def is_source(line: str) -> bool:
    return len(line) <= _LONGEST_SOURCE and bool(_SOURCE.search(line))


def is_prose(line: str) -> bool:
    """A heading, the title of a report, or a person's sentence."""
    return bool(_PROSE.search(line)) and not is_stamped(line)


def is_stamped(line: str) -> bool:
    """A logger wrote it."""
    return bool(_STAMP.search(line, 0, 200))


def _is_progress(line: str) -> bool:
    return bool(_PROGRESS.search(line)) and not (_NOT_PROGRESS.search(line) or is_prose(line))


def last_progress(block: Block) -> list[int]:
    """Where the last two lines start that show the job at work."""
    starts = {start for word in _PROGRESS_WORDS for start in islice(_progress(block, word), 2)}
    return sorted(starts)[-2:]


def _progress(block: Block, word: bytes) -> Iterator[int]:
    start = block.stop
    for _ in range(_CANDIDATES):
        if (offset := block.folded.rfind(word, block.start, start)) < 0:
            return
        start, end = block.line_around(offset)
        if _is_progress(line := block.text[start:end]) and not is_source(line):
            yield start
