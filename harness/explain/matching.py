"""Finds the lines of one block that a signature, or no signature, accounts for."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from harness.explain.catalogue import Signature, harmless, signatures
from harness.explain.lines import ERROR_LOOKING, is_quiet, is_source
from harness.explain.phrases import Phrase
from harness.explain.reader import Block

# Of a block's error-looking lines, so that a flood of known ones costs little more than other text.
_CANDIDATES = 100


class Line(NamedTuple):
    """Offsets in a block."""

    start: int
    end: int
    phrase: Phrase
    phrase_end: int


def lines_with(phrase: Phrase, block: Block, offset: int = 0) -> Iterator[Line]:
    if not phrase.words <= block.words:
        return
    offset = max(offset, block.start)
    while (found := phrase.pattern.search(block.folded, offset)) and found.start() < block.stop:
        start, offset = block.line_around(found.start())
        if not is_source(block.text[start : found.end()]):
            yield Line(start, offset, phrase, found.end())


def first_with(phrases: Iterable[Phrase], block: Block) -> Line | None:
    return _earliest(lines_with(phrase, block) for phrase in phrases)


def first_match(signature: Signature, block: Block, offset: int) -> Line | None:
    def counts(line: Line) -> bool:
        if not signature.any_level and is_quiet(block.text[line.start : line.phrase_end]):
            return False
        return not _holds(block.part(line.start, line.end), (*signature.unless, *harmless()))

    possible = (phrase for phrase in signature.match if phrase.words <= block.words)
    return _earliest(filter(counts, lines_with(phrase, block, offset)) for phrase in possible)


def last_unknown_error(block: Block) -> tuple[int, int] | None:
    known = [*harmless(), *(phrase for signature in signatures() for phrase in signature.match)]
    candidates = deque(ERROR_LOOKING.finditer(block.text, block.start, block.stop), _CANDIDATES)
    for found in reversed(candidates):
        start, end = block.line_around(found.start())
        line = block.part(start, end)
        quiet = is_quiet(block.text[start : found.end()])
        if not (quiet or is_source(line.text) or _holds(line, known)):
            return start, end
    return None


def _earliest(searches: Iterable[Iterator[Line]]) -> Line | None:
    firsts = (line for search in searches if (line := next(search, None)))
    return min(firsts, key=lambda line: line.start, default=None)


def _holds(line: Block, phrases: Iterable[Phrase]) -> bool:
    return any(p.words <= line.words and p.pattern.search(line.folded) for p in phrases)
