"""DLRM as torch.nn modules and torch.optim, sharing no arithmetic with the recipe."""

from itertools import islice
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from recipes.dlrm.data import Batches
from recipes.dlrm.model import initial_weights


class PlainDlrm(nn.Module):
    def __init__(self, spec, seed):
        super().__init__()
        self.model = spec.model
        layers, table_rows = initial_weights(spec, seed)
        joined = table_rows(0, spec.model.total_rows).clone()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(rows, freeze=False, mode="sum")
            for rows in joined.split(spec.model.table_rows)
        )
        self.linears = {name: nn.Linear(*shape) for name, shape in spec.model.layers.items()}
        stacks = {"bottom": [], "top": []}
        for name, linear in self.linears.items():
            linear.weight.data, linear.bias.data = (
                layers[f"{name}.weight"].T,
                layers[f"{name}.bias"],
            )
            stacks[name.partition(".")[0]] += [linear, nn.ReLU()]
        self.bottom = nn.Sequential(*stacks["bottom"])
        self.top = nn.Sequential(*stacks["top"][:-1], nn.Sigmoid())

    def forward(self, dense, ids, in_bag):
        offsets = np.cumsum([0, *self.model.table_rows])
        vectors = [self.bottom(dense)]
        for t, table in enumerate(self.tables):
            weights = None if in_bag is None else in_bag[:, t]
            vectors.append(table(ids[:, t].long() - offsets[t], per_sample_weights=weights))
        if self.model.interaction == "dot":
            itself = self.model.self_interaction
            pairs = [(i, j) for i in range(len(vectors)) for j in range(i + itself)]
            products = [(vectors[i] * vectors[j]).sum(1, keepdim=True) for i, j in pairs]
            vectors = [vectors[0], *products]
        return self.top(torch.cat(vectors, 1)).squeeze(1)

    def predict(self, batch):
        """Without the padding."""
        real = {
            name: torch.from_numpy(array[batch["weights"] > 0]) for name, array in batch.items()
        }
        return self(real["dense"], real["ids"], real.get("in_bag")), real["labels"]

    def weights(self):
        found = {"table": torch.cat([table.weight for table in self.tables])}
        for name, linear in self.linears.items():
            found |= {f"{name}.weight": linear.weight.T, f"{name}.bias": linear.bias}
        return {name: tensor.detach() for name, tensor in found.items()}


def batches_of(config):
    prepared = config.recipe.prepare(config, lambda text: None)
    worker = SimpleNamespace(
        job=SimpleNamespace(prepared=prepared),
        config=config,
        global_batch=config.train.global_batch(1),
        runtime=SimpleNamespace(rank=0, ranks=1),
    )
    return Batches(worker, config.recipe)


def train_plainly(config, rates):
    """The model after one step at each rate, and the losses."""
    model, kind = PlainDlrm(config.recipe, config.seed), config.train.optimizer
    tables = list(model.tables.parameters())
    row_squares = [torch.zeros(len(table), 1) for table in tables]
    dense = [*model.bottom.parameters(), *model.top.parameters()]
    stock = torch.optim.SGD if kind == "sgd" else torch.optim.Adagrad
    optimizer = stock(dense if kind == "rowwise_adagrad" else dense + tables)
    criterion = nn.BCELoss() if config.recipe.loss == "bce" else nn.MSELoss()
    losses = []
    for lr, batch in zip(rates, islice(batches_of(config).training(0), len(rates)), strict=True):
        model.zero_grad()
        loss = criterion(*model.predict(batch))
        loss.backward()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        if kind == "rowwise_adagrad":
            for table, squares in zip(tables, row_squares, strict=True):
                squares += (table.grad**2).mean(1, keepdim=True)
                table.data -= lr * table.grad / (squares.sqrt() + 1e-10)
        losses.append(loss.item())
    return model, losses
