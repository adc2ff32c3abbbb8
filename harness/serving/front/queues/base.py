"""The interface of a queue of sequences, and the default queue, in this server's memory."""

from typing import Protocol

from harness.serving.front.dispatcher import Dispatcher, Sequence
from harness.serving.front.request import ServingError


class Queue(Protocol):
    # The most sequences that one request can ever be admitted with.
    capacity: int
    # Why nothing can be put at the moment, if so.
    unavailable: str | None

    async def put(self, sequences: list[Sequence]) -> None:
        """Queue all the sequences, or queue none and raise `ServingError`."""

    def cancel(self, sequence: Sequence) -> None: ...

    async def run(self) -> None:
        """Do the queue's background work until cancelled."""


def full(waiting: int, most: int) -> ServingError:
    return ServingError(
        429,
        f"The queue is full: {waiting} sequences are waiting, and the limit is "
        f"serve.max_waiting={most}. Try again shortly.",
    )


class EmbeddedQueue:
    def __init__(self, dispatcher: Dispatcher, max_waiting: int) -> None:
        self._dispatcher = dispatcher
        self._max_waiting = max_waiting
        self.capacity = dispatcher.slots + max_waiting
        self.unavailable: str | None = None

    async def put(self, sequences: list[Sequence]) -> None:
        held = len(self._dispatcher)
        if held + len(sequences) > self.capacity:
            raise full(max(0, held - self._dispatcher.slots), self._max_waiting)
        for sequence in sequences:
            self._dispatcher.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self._dispatcher.cancel(sequence)

    async def run(self) -> None:
        pass
