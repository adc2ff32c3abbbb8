"""DLRM for `export`. The file takes a log's own counts and hashes, and preprocesses them itself."""

import json
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from harness.runtime.protocol import Tensors
from harness.training.export.exportable import Arrays, Exportable, require_tensors
from harness.training.restore import Checkpoint
from harness.training.task import Rows
from recipes.dlrm import model
from recipes.dlrm.data import Features
from recipes.dlrm.spec import DlrmModel, DlrmSpec

_HASHES = 2**32


def build(spec: DlrmSpec, checkpoint: Checkpoint) -> Exportable:
    sizes = spec.model.table_rows
    shapes: dict[str, Rows] = {}
    for name, (fan_in, fan_out) in spec.model.layers.items():
        shapes |= {f"{name}.weight": Rows((fan_in, fan_out)), f"{name}.bias": Rows((fan_out,))}
    require_tensors(checkpoint, shapes | {model.TABLE: Rows((sum(sizes), spec.model.width))})
    whole = checkpoint.whole()
    layers = {name: whole[name] for name in shapes}
    # Saving copies one tensor at a time, so separate tables cost far less memory than the joined.
    spans = pairwise(accumulate(sizes, initial=0))
    tables = [checkpoint.rows(model.TABLE, start, stop) for start, stop in spans]
    counts = bool(spec.data.path) or spec.data.generator == "clicks"
    inputs = {
        "dense": "raw counts, 0 if missing. The file takes ln(1 + max(x, 0))"
        if counts
        else "features, used as they are",
        "ids": "for each table a row or a 32-bit hash, 0 if missing. The file takes it modulo the "
        "table's rows",
    }
    if spec.model.bag_size > 1:
        inputs["in_bag"] = "1 for an id that counts, 0 for padding"
    return Exportable(
        module=_Served(spec.model, layers, tables, counts),
        inputs=inputs,
        outputs={"probability": "of a click", "logit": "the same before the sigmoid"},
        sample=partial(_sample, spec.model, counts),
        reference=partial(_as_trained, spec.model, counts, layers, checkpoint),
        tolerance=1e-5,
        metadata={"table_rows": json.dumps(sizes)},
    )


class _Served(nn.Module):
    def __init__(
        self, shape: DlrmModel, layers: Tensors, tables: list[Tensor], counts: bool
    ) -> None:
        super().__init__()
        self._shape = shape
        self._counts = counts
        self._names = list(layers)
        self.layers = nn.ParameterList(layers.values())
        self.tables = nn.ParameterList(tables)
        self.sizes = nn.Buffer(torch.tensor(shape.table_rows).unsqueeze(1))

    def forward(
        self, dense: Tensor, ids: Tensor, in_bag: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if self._counts:
            dense = dense.clamp(min=0).log1p()
        # The first modulo reads a hash that was stored as a signed number.
        rows = (ids.unsqueeze(2) if in_bag is None else ids) % _HASHES % self.sizes
        looked_up = [
            nn.functional.embedding(rows[:, number], table)
            for number, table in enumerate(self.tables)
        ]
        found = torch.stack(looked_up, dim=1)
        pooled = (found if in_bag is None else found * in_bag.unsqueeze(3)).sum(2)
        layers = dict(zip(self._names, self.layers, strict=True))
        logits = model.logits(self._shape, layers, dense, pooled)
        return logits.sigmoid(), logits


def _sample(shape: DlrmModel, counts: bool, batch: int, random: np.random.Generator) -> Arrays:
    dense = random.random((batch, shape.bottom[0]), np.float32)
    ids = random.integers(-_HASHES // 2, _HASHES, (batch, len(shape.table_rows), shape.bag_size))
    # Each table's first and last row, where a wrong offset would show.
    ids[1:2, :, 0], ids[2:3, :, 0] = 0, np.array(shape.table_rows) - 1
    sample = {"dense": np.round(100**dense - 3) if counts else dense}
    if shape.bag_size == 1:
        return sample | {"ids": ids[:, :, 0]}
    in_bag = np.arange(shape.bag_size) <= random.integers(shape.bag_size, size=(*ids.shape[:2], 1))
    return sample | {"ids": ids, "in_bag": in_bag.astype(np.float32)}


def _as_trained(
    shape: DlrmModel, counts: bool, layers: Tensors, checkpoint: Checkpoint, inputs: Arrays
) -> Arrays:
    """Compute the outputs with training's own preprocessing and the joined table."""
    columns: dict[str, np.ndarray] = {
        "label": np.zeros(len(inputs["ids"])),
        "dense": inputs["dense"].astype(np.int32 if counts else np.float32),
        "sparse": inputs["ids"].astype(np.uint32),
    }
    if "in_bag" in inputs:
        columns["bag"] = inputs["in_bag"].sum(2)
    rows = np.empty(len(inputs["ids"]), [(n, c.dtype, c.shape[1:]) for n, c in columns.items()])
    for name, column in columns.items():
        rows[name] = column
    features = {name: torch.tensor(values) for name, values in Features(shape)(rows).items()}
    wanted, places = features["ids"].unique(return_inverse=True)
    found = torch.cat([checkpoint.rows(model.TABLE, row, row + 1) for row in wanted.tolist()])
    weights = features.get("in_bag", torch.ones(())).unsqueeze(-1)
    logits = model.logits(shape, layers, features["dense"], (found[places] * weights).sum(2))
    return {"probability": logits.sigmoid().numpy(), "logit": logits.numpy()}
