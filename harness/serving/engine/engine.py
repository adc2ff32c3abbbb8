"""Continuous batching: sequences join and leave between runs of the model."""

from itertools import chain, islice

from harness.models.shapes import Shapes
from harness.serving.engine.beams import BeamSearch
from harness.serving.engine.runner import Runner
from harness.serving.engine.sequence import Generation
from harness.serving.wire import Submit, Update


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
        """Return each replica's oldest sequence that has not yet read its prompt."""
        self._admit()
        prefilling = [sequence for sequence in self._running.values() if sequence.prefilling]
        return list({sequence.replica: sequence for sequence in reversed(prefilling)}.values())

    def to_decode(self) -> list[Generation]:
        return [sequence for sequence in self._running.values() if not sequence.prefilling]

    def _admit(self) -> None:
        """Admit strictly in order, or a search that needs several slots might starve."""
        while self._waiting:
            sequence = next(iter(self._waiting.values()))
            order, free = sequence.order, max(self._free, key=len)
            if len(free) < order.beams:
                return
            replica = self._free.index(free)
            self._held[order.id] = [free.pop() for _ in range(order.beams)]
            sequence.place(replica, [self._shapes.pages_of(slot) for slot in self._held[order.id]])
            self._running[order.id] = self._waiting.pop(order.id)


class Engine:
    def __init__(self, runner: Runner, vocabulary: int) -> None:
        self._runner = runner
        self._vocabulary = vocabulary
        self._scheduler = Scheduler(runner.shapes)
        self._just_prefilled = False

    @property
    def idle(self) -> bool:
        return self._scheduler.idle

    def submit(self, order: Submit) -> None:
        kind = BeamSearch if order.beams > 1 else Generation
        self._scheduler.add(kind(order, self._vocabulary))

    def cancel(self, sequence_id: int) -> None:
        self._scheduler.remove(sequence_id)

    def step(self) -> list[Update]:
        """Alternate prefill chunks and decode steps, so that neither stalls the other."""
        prefilling, decoding = self._scheduler.to_prefill(), self._scheduler.to_decode()
        self._just_prefilled = bool(prefilling) and not (self._just_prefilled and decoding)
        return self._run(prefilling if self._just_prefilled else decoding)

    def _run(self, sequences: list[Generation]) -> list[Update]:
        if not sequences:
            return []
        batches = [sequence.rows(self._runner.shapes.chunk) for sequence in sequences]
        logits = iter(self._runner.run(list(chain(*batches))))
        updates = []
        for sequence, rows in zip(sequences, batches, strict=True):
            update = sequence.advance(rows, list(islice(logits, len(rows))))
            while sequence.forks:
                self._runner.copy_page(sequence.replica, *sequence.forks.pop())
            if update:
                updates.append(update)
                if update.finish:
                    self._scheduler.remove(update.id)
        return updates
