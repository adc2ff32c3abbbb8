"""The language of signatures: words in order, whatever their case and punctuation.

`<n>` stands for a number and `...` for a short stretch of the same line. There are no regular
expressions in the data, so no signature can make a search slower than linear.
"""

import re
import string
from functools import cached_property
from itertools import pairwise

_KEPT = dict(zip(string.ascii_uppercase, string.ascii_lowercase, strict=True))
_KEPT |= {same: same for same in string.ascii_lowercase + string.digits} | {"\n": "\n", "\r": "\n"}
_FOLD = bytes(ord(_KEPT.get(chr(byte), " ")) for byte in range(256))
_NO_DIGITS = bytes.maketrans(string.digits.encode(), b" " * 10)
_NUMBER = "<n>"
_TOKEN = rf"{_NUMBER}|[a-z]+|[0-9]+"
_GAP = r"[^\n]{0,300}?"
_MOST_GAPS = 2


def fold(text: str) -> bytes:
    """Lower-case letters, digits, line ends and spaces, each at the offset that it has in text."""
    return text.encode("ascii", "replace").translate(_FOLD)


def vocabulary(folded: bytes) -> set[bytes]:
    return set(folded.translate(_NO_DIGITS).split())


class Phrase:
    def __init__(self, text: str) -> None:
        self.text = text
        self._pieces = [re.findall(_TOKEN, part) for part in text.lower().split("...")]
        if len(self._pieces) > _MOST_GAPS + 1 or not all(
            piece and piece[0] != _NUMBER for piece in self._pieces
        ):
            raise ValueError(f"{text!r}: use at most {_MOST_GAPS} gaps, and start parts with words")
        # A text that lacks one of these need not be searched, which is what makes scans fast.
        self.words = vocabulary(fold(text.replace(_NUMBER, " ")))

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """To be searched for in folded text."""
        return re.compile(_GAP.join(map(_whole_words, self._pieces)).encode())


def _whole_words(tokens: list[str]) -> str:
    def kind(token: str) -> str:
        return "[a-z]" if token.isalpha() else "[0-9]"

    # The boundary comes after the first word, because `re` is far faster with a literal start.
    pattern = f"{tokens[0]}(?<!{kind(tokens[0])}{tokens[0]})"
    for before, token in pairwise(tokens):
        pattern += " {1,16}" if kind(before) == kind(token) else " {0,16}"
        pattern += "[0-9]{1,20}" if token == _NUMBER else token
    return f"{pattern}(?!{kind(tokens[-1])})"
