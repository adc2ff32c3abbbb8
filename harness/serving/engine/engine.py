"""Continuous batching: sequences join and leave between runs of the model."""

from itertools import chain, islice

from harness.serving.engine.beams import BeamSearch
from harness.serving.engine.runner import Runner
from harness.serving.engine.scheduler import Scheduler
from harness.serving.engine.sequence import Generation
from harness.serving.wire import Submit, Update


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
        """A chunk of a prompt or a token for all, in turns, so that neither stalls the other."""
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
