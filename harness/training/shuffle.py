"""A shuffled order over more rows than fit in memory, with any position in reach at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_ROWS = 1024
WINDOW_BLOCKS = 256
WINDOW_ROWS = BLOCK_ROWS * WINDOW_BLOCKS
FEISTEL_ROUNDS = 6


def generator_for(seed: int, *key: int) -> np.random.Generator:
    """An independent random stream for each seed and key."""
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=key))


class ShuffledRows:
    """Cuts the rows into blocks, deals the blocks into windows, and shuffles within each window.

    `read(start, stop)` gives rows in stored order. Only the current window is kept.
    """

    def __init__(self, read: Callable[[int, int], NDArray[Any]], rows: int, seed: int) -> None:
        self._read = read
        self._rows = rows
        self._seed = seed
        self._kept: tuple[tuple[int, int], NDArray[Any]] | None = None

    def take(self, epoch: int, start: int, stop: int) -> NDArray[Any]:
        """A copy of positions `start` to `stop` of this epoch's order."""
        if not 0 <= start <= stop <= self._rows:
            raise IndexError(f"positions {start} to {stop} are not within {self._rows} rows")
        if start == stop:
            return self._read(0, 0)
        pieces = []
        while start < stop:
            number, offset = divmod(start, WINDOW_ROWS)
            pieces.append(_copy(self._window(epoch, number)[offset : offset + stop - start]))
            start += len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _window(self, epoch: int, number: int) -> NDArray[Any]:
        kept = self._kept
        if kept is None or kept[0] != (epoch, number):
            kept = self._kept = None  # Free the old window before the new one is built.
            rows = np.concatenate([self._read(*span) for span in self._spans(epoch, number)])
            order = generator_for(self._seed, epoch, number).permutation(len(rows))
            kept = self._kept = (epoch, number), rows.take(order, axis=0)
        return kept[1]

    def _spans(self, epoch: int, number: int) -> list[tuple[int, int]]:
        """The stretches of stored rows that make up one window."""
        if self._rows <= WINDOW_ROWS:
            return [(0, self._rows)]
        random = generator_for(self._seed, epoch)
        # The short block always comes last, so that every window starts at a known position.
        # Cutting from a random row, and wrapping round, puts other rows in it each epoch.
        origin = int(random.integers(self._rows))
        keys = random.integers(2**64, size=FEISTEL_ROUNDS, dtype=np.uint64).tolist()
        whole_blocks = self._rows // BLOCK_ROWS
        end = min((number + 1) * WINDOW_ROWS, self._rows)
        spans = []
        for position in range(number * WINDOW_ROWS, end, BLOCK_ROWS):
            slot = position // BLOCK_ROWS
            block = _permuted(slot, whole_blocks, keys) if slot < whole_blocks else slot
            start = (origin + block * BLOCK_ROWS) % self._rows
            stop = start + min(BLOCK_ROWS, end - position)
            spans.append((start, min(stop, self._rows)))
            if stop > self._rows:
                spans.append((0, stop - self._rows))
        return sorted(spans)


def _copy(rows: NDArray[Any]) -> NDArray[Any]:
    # ndarray.copy goes through a structured row field by field; take moves whole rows.
    return rows.take(np.arange(len(rows)), axis=0)


def _permuted(index: int, count: int, keys: list[int]) -> int:
    """Element `index` of a permutation of range(count) that is never held in memory.

    A Feistel network permutes a range of 4**n numbers; repeating it until the result is below
    `count` (cycle walking) narrows that to a permutation of range(count).
    """
    half_bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << half_bits)
        for key in keys:
            mixed = (right ^ key) * 0x9E3779B97F4A7C15 % 2**64
            mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15 % 2**64
            left, right = right, left ^ mixed >> (64 - half_bits)
        index = left << half_bits | right
        if index < count:
            return index
