"""What the engine asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from harness.models.shapes import Shapes

Logits = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Row:
    """Tokens to add to one sequence's cache."""

    copy: int
    # The sequence's pages in that copy's cache, in the order of their positions.
    pages: list[int]
    # The position of the first token.
    start: int
    tokens: list[int]
    # Logits are needed after this many of the tokens, counted from the last.
    wanted: int = 1


class Runner(Protocol):
    shapes: Shapes

    def run(self, rows: Sequence[Row]) -> list[Logits]:
        """[wanted, vocabulary] for each row. Every row has one token, or each copy one row."""

    def copy_page(self, copy: int, source: int, target: int) -> None: ...
