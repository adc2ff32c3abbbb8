from itertools import count

import torch

from harness.training.loop import train
from harness.training.optimizer import Optimizer, loss_and_gradients
from harness.training.task import Task


class Regression(Task):
    steps_per_epoch = 100

    def initial_state(self):
        self.optimizer = Optimizer(self.runtime, self.config.train)
        return self.optimizer.initial_state({"weight": torch.zeros(self.config.recipe.features)})

    def batches(self, start):
        shape = self.worker.global_batch, self.config.recipe.features
        for number in count(start):
            x = torch.randn(shape, generator=torch.Generator().manual_seed(number))
            x = x.chunk(self.runtime.ranks)[self.runtime.rank]
            yield {"x": x, "y": 3 * x.sum(1)}

    def step(self, state, batch, lr):
        def loss_of(weights):
            errors = batch["x"] @ weights["weight"] - batch["y"]
            return (errors**2).sum() / self.worker.global_batch

        loss, gradients = loss_and_gradients(loss_of, state, ["weight"])
        self.optimizer.update(state, gradients, lr)
        return loss


def main(worker):
    train(Regression(worker))
