"""AUC, log loss and accuracy, in memory that does not grow with the rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The sign, the exponent and 13 bits of a float32: logits within 0.01% of each other tie.
_BITS = 22


class ClickScores:
    def __init__(self) -> None:
        self._histograms = np.zeros((2, 1 << _BITS), np.int64)
        self._loss = 0.0
        self._right = self._rows = 0

    def add(self, logits: NDArray[np.float32], labels: NDArray[np.float32]) -> None:
        clicked = labels > 0.5
        # Flipping makes the bit patterns of floats sort as the floats do. Adding 0 turns -0 to 0.
        bits = (logits + np.float32(0)).view(np.uint32)
        ordered = np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))
        np.add.at(self._histograms, (clicked.astype(np.intp), ordered >> (32 - _BITS)), 1)
        wide = logits.astype(np.float64)
        self._loss += float((np.logaddexp(0, wide) - wide * labels).sum())
        self._right += int(((logits > 0) == clicked).sum())
        self._rows += len(labels)

    def metrics(self) -> dict[str, Any]:
        """AUC is absent unless both classes occur."""
        others, clicks = self._histograms[:, self._histograms.any(0)].astype(np.float64)
        pairs = clicks.sum() * others.sum()
        won = (clicks * (others.cumsum() - others / 2)).sum()
        return {
            **({"auc": float(won / pairs)} if pairs else {}),
            "log_loss": self._loss / self._rows,
            "accuracy": self._right / self._rows,
            "eval_samples": self._rows,
        }
