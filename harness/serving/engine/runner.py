"""What the engine asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from harness.models.shapes import Shapes

Logits = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class BatchRow:
    """Tokens to add to one sequence's cache."""

    replica: int
    # The sequence's pages in that replica's cache, in the order of their positions.
    pages: list[int]
    # The position of the first token.
    start: int
    tokens: list[int]
    # Logits are needed after this many of the tokens, counted from the last.
    wanted: int = 1


class Runner(Protocol):
    shapes: Shapes

    def run(self, rows: Sequence[BatchRow]) -> list[Logits]:
        """Return [wanted, vocabulary] a row. Each row has one token, or each replica one row."""

    def copy_page(self, replica: int, source: int, target: int) -> None: ...
