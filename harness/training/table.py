"""An embedding table that is split by rows over the devices, with sparse updates.

Every device looks up the ids of the whole batch in its own rows, and the sum over the devices
gives each its share of the batch. So a step costs in proportion to the ids, never to the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.errors import ConfigError
from harness.runtime.protocol import Runtime, Tensors
from harness.training.optimizer import ADAGRAD_EPSILON
from harness.training.task import InitialState, Rows


@dataclass(frozen=True)
class Lookup:
    # [samples of this rank, bags, width]: the sum of each bag's rows.
    pooled: Tensor
    # Both [all samples, bags, bag size]. A row that is another device's, or padding, has weight 0.
    rows: Tensor
    weights: Tensor | None


class ShardedTable:
    def __init__(self, runtime: Runtime, name: str, optimizer: str) -> None:
        if optimizer not in ("sgd", "adagrad", "rowwise_adagrad"):
            raise ConfigError(
                f"The table '{name}' cannot use {optimizer}, since its updates are sparse. Use "
                "sgd, adagrad or rowwise_adagrad."
            )
        self._runtime = runtime
        self._name = name
        self._optimizer = optimizer

    def initial_state(
        self, rows: int, width: int, initial: Callable[[int, int], Tensor]
    ) -> InitialState:
        state: InitialState = {self._name: Rows((rows, width), initial)}
        if self._optimizer != "sgd":
            squares = (rows, width if self._optimizer == "adagrad" else 1)
            state[f"squares.{self._name}"] = Rows(squares)
            state[f"slots.{self._name}"] = Rows((rows,), dtype=torch.int32, saved=False)
        return state

    def look_up(self, state: Tensors, ids: Tensor, weights: Tensor | None = None) -> Lookup:
        """`ids` and `weights` are [samples of this rank, bags, bag size]."""
        runtime, table = self._runtime, state[self._name]
        rows = runtime.all_gather(ids)
        weights = None if weights is None else runtime.all_gather(weights)
        if runtime.parts > 1:
            rows = rows - runtime.part * len(table)
            own = (rows >= 0) & (rows < len(table))
            rows = rows * own
            weights = own.to(table.dtype) if weights is None else weights * own
        found = table.index_select(0, rows.flatten()).view(*rows.shape, -1)
        if weights is not None:
            found = found * weights.unsqueeze(-1)
        return Lookup(runtime.reduce_scatter(found.sum(2)), rows, weights)

    def update(self, state: Tensors, lookup: Lookup, gradient: Tensor, lr: Tensor) -> None:
        """`gradient` is that of `lookup.pooled`."""
        gradient = self._runtime.all_gather(gradient).unsqueeze(2).expand(*lookup.rows.shape, -1)
        if lookup.weights is not None:
            gradient = gradient * lookup.weights.unsqueeze(-1)
        rows, gradient = lookup.rows.flatten(), gradient.flatten(0, 2)
        if self._optimizer != "sgd":
            gradient = self._sum_duplicates(state, rows, gradient)
            squared = gradient * gradient
            if self._optimizer == "rowwise_adagrad":
                squared = squared.mean(1, keepdim=True)
            squares = state[f"squares.{self._name}"].index_add_(0, rows, squared)
            gradient = gradient / (squares.index_select(0, rows).sqrt() + ADAGRAD_EPSILON)
        state[self._name].index_add_(0, rows, -lr * gradient)

    def _sum_duplicates(self, state: Tensors, rows: Tensor, gradient: Tensor) -> Tensor:
        """Adagrad squares a row's whole gradient: one of its positions gets that, the rest zero.

        Each position writes its number into its row's slot, and whichever write stays is the one.
        That is several times faster than sorting.
        """
        positions = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        slots = state[f"slots.{self._name}"].index_put_((rows,), positions)
        return torch.zeros_like(gradient).index_add_(0, slots.index_select(0, rows), gradient)
