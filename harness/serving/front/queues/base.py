"""Where a request's sequences wait for an engine."""

from typing import Protocol

from harness.serving.front.request import ServingError
from harness.serving.front.sequence import Sequence


class Queue(Protocol):
    # The most sequences that one request can ever be admitted with.
    capacity: int
    # Why nothing can be put at the moment, if so.
    trouble: str | None

    async def put(self, sequences: list[Sequence]) -> None:
        """All of them, or none and a `ServingError`."""

    def cancel(self, sequence: Sequence) -> None: ...

    async def run(self) -> None:
        """Whatever the queue does in the background, until it is cancelled."""


def full(waiting: int, most: int) -> ServingError:
    return ServingError(
        429,
        f"The queue is full: {waiting} sequences are waiting, and the limit is "
        f"serve.max_waiting={most}. Try again shortly.",
    )
