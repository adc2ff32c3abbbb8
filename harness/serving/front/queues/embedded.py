"""The default queue: this server's own memory."""

from harness.serving.front.dispatcher import Dispatcher
from harness.serving.front.queues.base import full
from harness.serving.front.sequence import Sequence


class EmbeddedQueue:
    def __init__(self, dispatcher: Dispatcher, max_waiting: int) -> None:
        self._dispatcher = dispatcher
        self._max_waiting = max_waiting
        self.capacity = dispatcher.slots + max_waiting
        self.trouble: str | None = None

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
