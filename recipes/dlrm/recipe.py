"""DLRM as a task of the training loop."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.runtime.protocol import Tensors
from harness.runtime.worker import Worker
from harness.training.loop import train
from harness.training.optimizer import Optimizer, loss_and_gradients
from harness.training.table import Lookup, ShardedTable
from harness.training.task import Batch, Evaluation, InitialState, Task
from recipes.dlrm import model
from recipes.dlrm.data import Batches
from recipes.dlrm.model import initial_weights
from recipes.dlrm.scores import ClickScores
from recipes.dlrm.spec import DlrmSpec


def main(worker: Worker) -> None:
    task = Dlrm(worker)
    worker.reporter.metrics({"synthetic_data": not task.spec.data.path})
    train(task)


class Dlrm(Task):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        assert isinstance(self.config.recipe, DlrmSpec)
        self.spec = self.config.recipe
        self.data = Batches(worker, self.spec)
        self.steps_per_epoch = self.data.per_epoch
        self._optimizer = Optimizer(self.runtime, self.config.train)
        self._table = ShardedTable(self.runtime, model.TABLE, self.config.train.optimizer)
        self._layers = [
            f"{n}.{kind}" for n in self.spec.model.layers for kind in ("weight", "bias")
        ]

    def initial_state(self) -> InitialState:
        layers, table_rows = initial_weights(self.spec, self.config.seed)
        shape = self.spec.model.total_rows, self.spec.model.width
        return {
            **self._optimizer.initial_state(layers),
            **self._table.initial_state(*shape, table_rows),
        }

    def batches(self, start: int) -> Iterator[Batch]:
        return self.data.training(start)

    def look_up(self, state: Tensors, batch: Tensors) -> Lookup:
        return self._table.look_up(state, batch["ids"], batch.get("in_bag"))

    def step(self, state: Tensors, batch: Tensors, lr: Tensor) -> Tensor:
        def loss_of(values: Tensors) -> Tensor:
            logits = model.logits(self.spec.model, values, batch["dense"], values["pooled"])
            return (model.losses(self.spec.loss, logits, batch["labels"]) * batch["weights"]).sum()

        # Autograd stops at the looked-up rows, so no gradient is ever the size of the table.
        lookup = self.look_up(state, batch)
        values = state | {"pooled": lookup.pooled}
        loss, gradients = loss_and_gradients(loss_of, values, [*self._layers, "pooled"])
        self._table.update(state, lookup, gradients.pop("pooled"), lr)
        self._optimizer.update(state, gradients, lr)
        return loss

    def evaluation(self) -> Evaluation | None:
        return DlrmEvaluation(self) if self.data.held_out_rows else None


class DlrmEvaluation(Evaluation):
    def __init__(self, task: Dlrm) -> None:
        self._task = task
        self._scores = ClickScores()

    def batches(self) -> Iterator[Batch]:
        return self._task.data.held_out()

    def score(self, state: Tensors, batch: Tensors) -> Tensor:
        pooled = self._task.look_up(state, batch).pooled
        logits = model.logits(self._task.spec.model, state, batch["dense"], pooled)
        return torch.stack([logits, batch["labels"], batch["weights"]], dim=1)

    def add(self, rows: NDArray[Any]) -> None:
        logits, labels, _ = rows[rows[:, 2] > 0].T
        self._scores.add(logits, labels)

    def metrics(self) -> dict[str, Any]:
        return self._scores.metrics()
