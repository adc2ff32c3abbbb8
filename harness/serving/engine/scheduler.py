"""Which sequences hold the slots, and which of them run next. It holds no tensors."""

from harness.models.shapes import Shapes
from harness.serving.engine.sequence import Generation


class Scheduler:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._free = [list(range(shapes.slots)) for _ in range(shapes.replicas)]
        # By id, in order of arrival.
        self._waiting: dict[int, Generation] = {}
        self._running: dict[int, Generation] = {}
        self._held: dict[int, list[int]] = {}

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    def add(self, sequence: Generation) -> None:
        self._waiting[sequence.order.id] = sequence

    def remove(self, sequence_id: int) -> None:
        self._waiting.pop(sequence_id, None)
        if sequence := self._running.pop(sequence_id, None):
            self._free[sequence.replica] += self._held.pop(sequence_id)

    def to_prefill(self) -> list[Generation]:
        """In each replica, the oldest sequence that has not yet read its prompt."""
        self._admit()
        prefilling = [sequence for sequence in self._running.values() if sequence.prefilling]
        return list({sequence.replica: sequence for sequence in reversed(prefilling)}.values())

    def to_decode(self) -> list[Generation]:
        return [sequence for sequence in self._running.values() if not sequence.prefilling]

    def _admit(self) -> None:
        """Strictly in order, or a search that needs several slots might never get them."""
        while self._waiting:
            sequence = next(iter(self._waiting.values()))
            order, free = sequence.order, max(self._free, key=len)
            if len(free) < order.beams:
                return
            replica = self._free.index(free)
            self._held[order.id] = [free.pop() for _ in range(order.beams)]
            sequence.place(replica, [self._shapes.pages_of(slot) for slot in self._held[order.id]])
            self._running[order.id] = self._waiting.pop(order.id)
