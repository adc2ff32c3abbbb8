"""Optimisers for weights that every device holds. Their state exists from the first step on, and
the rate is a tensor, so that the step compiles once."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from harness.config.schema import TrainConfig
from harness.runtime.protocol import Runtime, Tensors

ADAGRAD_EPSILON = 1e-10
_LOWEST_RATE = 1e-7


def warmup_and_decay(train: TrainConfig, step: int) -> float:
    """Return a step's rate by DLRM's schedule: a linear rise, a hold, then a quadratic fall."""
    if step < train.warmup_steps:
        return train.lr * step / train.warmup_steps
    start = max(train.decay_start, train.warmup_steps)
    if not train.decay_steps or step < start:
        return train.lr
    left = max(start + train.decay_steps - step, 1)
    return max(train.lr * (left / train.decay_steps) ** 2, min(_LOWEST_RATE, train.lr))


class Optimizer:
    """As `torch.optim.SGD` and `Adagrad`. Row-wise Adagrad differs for tables only."""

    def __init__(self, runtime: Runtime, train: TrainConfig) -> None:
        self._runtime = runtime
        self._train = train
        self._adagrad = train.optimizer != "sgd"
        self._slot = "squares" if self._adagrad else "momentum" if train.momentum else None

    def initial_state(self, weights: Tensors) -> Tensors:
        """The weights, and what the optimiser keeps beside them."""
        kept = weights.items() if self._slot else ()
        return weights | {f"{self._slot}.{name}": torch.zeros_like(w) for name, w in kept}

    def update(self, state: Tensors, gradients: Tensors, lr: Tensor) -> None:
        """`gradients` are this rank's share. They are summed over the ranks here."""
        train = self._train
        summed = self._runtime.all_reduce(list(gradients.values()))
        for name, gradient in zip(gradients, summed, strict=True):
            weight = state[name]
            if train.weight_decay:
                gradient = gradient + train.weight_decay * weight
            if self._adagrad:
                squares = state[f"squares.{name}"].add_(gradient * gradient)
                gradient = gradient / (squares.sqrt() + ADAGRAD_EPSILON)
            elif train.momentum:
                gradient = state[f"momentum.{name}"].mul_(train.momentum).add_(gradient)
            weight.sub_(lr * gradient)


def loss_and_gradients(
    loss_of: Callable[[Tensors], Tensor], values: Tensors, names: Iterable[str]
) -> tuple[Tensor, Tensors]:
    """`loss_of(values)`, and its gradient with respect to each of `names`."""
    leaves = {name: values[name].detach().requires_grad_() for name in names}
    loss = loss_of(values | leaves)
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return loss.detach(), dict(zip(leaves, gradients, strict=True))
