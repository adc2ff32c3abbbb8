"""DLRM as it is usually written, for the benchmarks to run beside the harness.

`eager BATCH STEPS` prints the ms a step of plain PyTorch with sparse EmbeddingBag, Kaggle size.
`fbgemm BATCH STEPS` does the same with FBGEMM's fused tables, which TorchRec uses.
`xla` takes one step of the `dlrm` model under stock xmp.spawn.
"""

import sys
import time
from itertools import pairwise

import torch
from torch import nn


def mlp(*widths):
    return [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]


class SeparateTables(nn.ModuleList):
    def forward(self, bottom, ids):
        rows = [table(column).view(-1, 16) for table, column in zip(self, ids, strict=True)]
        return torch.stack([bottom, *rows], 1)


class FusedTables(nn.Module):
    """The backward pass updates the rows."""

    def __init__(self, sizes, batch):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        super().__init__()
        specs = [(rows, 16, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for rows in sizes]
        self.bags = ops.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=ops.OptimType.EXACT_SGD, learning_rate=0.1
        )
        for rows, weights in zip(sizes, self.bags.split_embedding_weights(), strict=True):
            weights.uniform_(-(rows**-0.5), rows**-0.5)
        self.offsets = torch.arange(len(sizes) * batch + 1)

    def forward(self, bottom, ids):
        pooled = self.bags(torch.cat(ids).flatten(), self.offsets)
        return torch.cat([bottom, pooled], 1).view(len(bottom), -1, 16)


class Dlrm(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        self.bottom = nn.Sequential(*mlp(13, 512, 256, 64, 16))
        self.top = nn.Sequential(*mlp(367, 512, 256, 1)[:-1])
        self.register_buffer("pairs", torch.tril_indices(27, 27, -1))

    def forward(self, dense, ids, labels):
        bottom = self.bottom(dense)
        vectors = self.tables(bottom, ids)
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        logits = self.top(torch.cat([bottom, products], 1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def batch_for(sizes, batch):
    """Ids are skewed as the harness's synthetic ones are."""
    ids = [((rows + 1) ** torch.rand(batch, 1) - 1).long() % rows for rows in sizes]
    return torch.rand(batch, 13), ids, (torch.rand(batch) < 0.25).float()


def sparse_bags(sizes):
    weights = [torch.empty(rows, 16).uniform_(-(rows**-0.5), rows**-0.5) for rows in sizes]
    return SeparateTables(
        nn.EmbeddingBag.from_pretrained(w, False, mode="sum", sparse=True) for w in weights
    )


def eager(kind, batch, steps):
    from harness.config.compose import compose
    from harness.config.job import JobConfig

    sizes = compose("config", JobConfig, ["recipe=dlrm_kaggle"]).recipe.model.table_rows
    model = Dlrm(FusedTables(sizes, batch) if kind == "fbgemm" else sparse_bags(sizes))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    # Made beforehand, whereas the harness's figure includes making its batches.
    batches = [batch_for(sizes, batch) for _ in range(steps)]
    for step, inputs in enumerate(batches):
        if step == 2:
            start = time.perf_counter()
        optimizer.zero_grad()
        model(*inputs).backward()
        optimizer.step()
    print(1000 * (time.perf_counter() - start) / (steps - 2))


def first_xla_step(index):
    import torch_xla
    import torch_xla.core.xla_model as xm

    device, sizes = torch_xla.device(), [10_007] * 26
    model = Dlrm(SeparateTables(nn.Embedding(rows, 16) for rows in sizes)).to(device)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.01)
    dense, ids, labels = batch_for(sizes, 128)
    loss = model(dense.to(device), torch.stack(ids).to(device), labels.to(device))
    loss.backward()
    xm.optimizer_step(optimizer, barrier=True)
    print("step 1/1 loss", loss.item(), flush=True)


if __name__ == "__main__":
    if sys.argv[1] != "xla":
        eager(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        import torch_xla.distributed.xla_multiprocessing as xmp

        xmp.spawn(first_xla_step)
