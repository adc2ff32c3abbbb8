"""DLRM as a task of the training loop, and its evaluation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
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
from recipes.dlrm.spec import DlrmSpec

# The sign, the exponent and 13 bits of a float32: logits within 0.01% of each other tie.
_BITS = 22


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

    def logits(self, weights: Tensors, batch: Tensors, pooled: Tensor) -> Tensor:
        return model.logits(self.spec.model, weights, batch["dense"], pooled, self._table.tiled)

    def step(self, state: Tensors, batch: Tensors, lr: Tensor) -> Tensor:
        def loss_of(values: Tensors) -> Tensor:
            logits = self.logits(values, batch, values["pooled"])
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
    main_score, score_range = "auc", (0, 1)

    def __init__(self, task: Dlrm) -> None:
        self._task = task
        self._scores = ClickScores()

    def batches(self) -> Iterator[Batch]:
        return self._task.data.held_out()

    def score(self, state: Tensors, batch: Tensors) -> Tensor:
        pooled = self._task.look_up(state, batch).pooled
        logits = self._task.logits(state, batch, pooled)
        return torch.stack([logits, batch["labels"], batch["weights"]], dim=1)

    def add(self, rows: NDArray[Any]) -> None:
        logits, labels, _ = rows[rows[:, 2] > 0].T
        self._scores.add(logits, labels)

    def metrics(self) -> dict[str, Any]:
        return self._scores.metrics()


class ClickScores:
    """AUC, log loss and accuracy are kept in memory that does not grow with the rows."""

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
