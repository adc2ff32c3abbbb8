"""What kind of line a match is on, and how to quote it."""

import re
import unicodedata

from harness.explain.phrases import fold
from harness.redact import redact

QUOTE_WIDTH = 240
_LONGEST_SOURCE = 400
_NEARBY = 200

# Levels as Python's logging, glog and c10 write them, and the names of exceptions.
_LEVEL = re.compile(
    r"(?P<quiet>Warning:|\b(?:WARN(?:ING)?|INFO|DEBUG)\b|\bwarning:"
    r"|\b[DIW]\d{4} |: [IW] |\[[IW]\d* )"
    r"|Error:|Exception:|\b(?:ERROR|FATAL|CRITICAL)\b|\b[EF]\d{4} |: [EF] |\[[EF]\d* "
)
# Tracebacks quote source, with messages that may never have been raised. Notebooks number it.
_SOURCE = re.compile(
    r"\braise \w[\w.]{0,80}\(|\bexcept \w[\w.]{0,80}(?:Error|Exception)\b|\bwarn(?:ing)?\(f?[\"']"
    r"|^[> ]{0,8}(?:-{1,6}> ?\d{1,5} | {3,6}\d{1,5} (?![%|])|│ [❱ ] +\d{1,5} )"
)
# Literal starts keep this fast on a large log.
ERROR_LOOKING = re.compile(
    r"E(?:rror(?::|\b(?<=[a-z]Error))|xception\b(?! ignored)|RROR\b|\d{4} \d\d:)"
    r"|F(?:ATAL\b|atal |\d{4} \d\d:)|error:|fatal:|panicked at|Check failed"
)
_QUOTING = re.compile(r"^[\s>]+")


def is_source(line: str) -> bool:
    return len(line) <= _LONGEST_SOURCE and bool(_SOURCE.search(line))


def is_quiet(prefix: str) -> bool:
    """Whether what follows is only a warning, or less. Wrappers stack levels: the last wins."""
    levels = list(_LEVEL.finditer(prefix, len(prefix) - _NEARBY)) or list(_LEVEL.finditer(prefix))
    return bool(levels and levels[-1]["quiet"])


def quote(line: str, shown: re.Pattern[bytes] | None = None) -> str:
    """The line, safe for a terminal, and cut to the part that `shown` matches if it is long."""
    # Redact first: a secret that has been cut in two is no longer recognised.
    line = "".join(" " if unicodedata.category(c)[0] == "C" else c for c in redact(line))
    line = " ".join(_QUOTING.sub("", line).split())
    if len(line) <= QUOTE_WIDTH:
        return line
    found = shown and shown.search(fold(line))
    start = min(max(0, found.start() - QUOTE_WIDTH // 4), len(line) - QUOTE_WIDTH) if found else 0
    end = start + QUOTE_WIDTH
    return "..." * (start > 0) + line[start:end] + "..." * (end < len(line))
