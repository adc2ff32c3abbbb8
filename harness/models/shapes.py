"""The few shapes that are ever compiled, and where a position lies in the KV cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# Positions in a page of the cache. Attention reads whole pages, and beams share them.
PAGE = 32
_SHORTEST_CHUNK = 32
_SHORTEST_CONTEXT = 128


class Bucket(NamedTuple):
    """A compiled shape: one replica's rows of new tokens, and the pages that each row reads."""

    rows: int
    tokens: int
    pages: int


@dataclass(frozen=True, kw_only=True)
class Shapes:
    # In each replica of the model.
    slots: int
    context: int
    chunk: int
    replicas: int = 1

    @property
    def spare_page(self) -> int:
        """Return the cache's last page, which padding is written to."""
        return self.slots * pages_for(self.context)

    def pages_of(self, slot: int) -> list[int]:
        count = pages_for(self.context)
        return list(range(slot * count, (slot + 1) * count))

    @cached_property
    def buckets(self) -> list[Bucket]:
        """Decoding takes one token from many rows, and prefill many tokens from one."""
        decoding = [(rows, 1) for rows in _ladder(1, self.slots, 4)]
        chunks = _ladder(_SHORTEST_CHUNK, min(self.chunk, self.context), 2)
        shortest, longest = pages_for(_SHORTEST_CONTEXT), pages_for(self.context)
        return [
            Bucket(rows, tokens, pages)
            for rows, tokens in dict.fromkeys(decoding + [(1, tokens) for tokens in chunks])
            # Reading the cache rivals reading the weights only in the full batch.
            for pages in _ladder(shortest, longest, 2 if (rows, tokens) == decoding[-1] else 4)
        ]

    def fitting(self, rows: int, tokens: int, positions: int) -> Bucket:
        pages = pages_for(positions)
        return next(
            shape
            for shape in self.buckets
            if shape.rows >= rows and shape.tokens >= tokens and shape.pages >= pages
        )


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


def _ladder(size: int, top: int, factor: int) -> list[int]:
    return [top] if size >= top else [size, *_ladder(size * factor, top, factor)]
