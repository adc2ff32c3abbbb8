"""DLRM above the embedding lookup, as a function of its weights, and its initial weights.

B samples, T tables, D the embedding width, F = T + 1 vectors, P pairs of them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from harness.runtime.protocol import Tensors
from harness.training.shuffle import generator_for
from harness.training.table_layout import LANES
from recipes.dlrm.spec import DlrmModel, DlrmSpec

TABLE = "table"
TableRows = Callable[[int, int], Tensor]
# Streams of the seed. The shuffle's are numbered by epoch from 0.
_LAYERS, _TABLE = 2**31, 2**31 + 1


def logits(
    model: DlrmModel, weights: Tensors, dense: Tensor, pooled_BTD: Tensor, tiled: bool = False
) -> Tensor:
    """Return each sample's logit, before the sigmoid. `tiled` gathers only from whole lanes."""
    bottom_BD = _mlp(weights, "bottom", len(model.bottom) - 1, dense).relu()
    vectors_BFD = torch.cat([bottom_BD.unsqueeze(1), pooled_BTD], dim=1)
    if model.interaction == "cat":
        joined = vectors_BFD.flatten(1)
    else:
        products_BP = pairwise(vectors_BFD, model.self_interaction, tiled)
        joined = torch.cat([bottom_BD, products_BP], dim=1)
    return _mlp(weights, "top", len(model.top), joined).squeeze(1)


def losses(kind: str, logits: Tensor, labels: Tensor) -> Tensor:
    if kind == "mse":
        return (logits.sigmoid() - labels) ** 2
    return functional.softplus(logits) - logits * labels


def _mlp(weights: Tensors, name: str, layers: int, values: Tensor) -> Tensor:
    """Weights are [in, out]. The last layer's activation is the caller's."""
    for layer in range(layers):
        values = values.relu() if layer else values
        values = values @ weights[f"{name}.{layer}.weight"] + weights[f"{name}.{layer}.bias"]
    return values


def pairwise(vectors_BFD: Tensor, diagonal: bool, tiled: bool = False) -> Tensor:
    """Return the dot products below the diagonal, by row: (1,0), (2,0), (2,1) and so on."""
    if vectors_BFD.requires_grad:
        return _Pairwise.apply(vectors_BFD, diagonal, tiled)
    count = vectors_BFD.shape[1]
    rows, columns = np.tril_indices(count, 0 if diagonal else -1)
    places_P = torch.tensor(rows * count + columns, dtype=torch.int32).to(vectors_BFD.device)
    return _columns((vectors_BFD @ vectors_BFD.transpose(1, 2)).flatten(1), places_P, tiled)


def _columns(matrix: Tensor, places: Tensor, tiled: bool) -> Tensor:
    if tiled:
        matrix = functional.pad(matrix, (0, -matrix.shape[1] % LANES))
    return matrix.index_select(1, places)


class _Pairwise(torch.autograd.Function):
    """Autograd's own backward is a scatter and two products. This is a gather and one product."""

    @staticmethod
    def forward(context: Any, vectors_BFD: Tensor, diagonal: bool, tiled: bool) -> Tensor:
        context.save_for_backward(vectors_BFD)
        context.diagonal, context.tiled = diagonal, tiled
        return pairwise(vectors_BFD.detach(), diagonal, tiled)

    @staticmethod
    def backward(context: Any, gradient_BP: Tensor) -> tuple[Tensor, None, None]:
        (vectors_BFD,) = context.saved_tensors
        count, device = vectors_BFD.shape[1], vectors_BFD.device
        rows, columns = np.tril_indices(count, 0 if context.diagonal else -1)
        pair_FF, uses_FF = np.zeros((count, count), np.int32), np.zeros((count, count), np.float32)
        for place in ((rows, columns), (columns, rows)):
            pair_FF[place] = np.arange(len(rows))
            uses_FF[place] += 1
        symmetric = _columns(
            gradient_BP, torch.from_numpy(pair_FF.ravel()).to(device), context.tiled
        )
        symmetric_BFF = symmetric.view(-1, count, count) * torch.from_numpy(uses_FF).to(device)
        return symmetric_BFF @ vectors_BFD, None, None


def initial_weights(spec: DlrmSpec, seed: int) -> tuple[Tensors, TableRows]:
    """Return normal layers, and a reader of the tables, uniform in ±sqrt(1/rows)."""
    model = spec.model
    if spec.init == "streams":
        layers = _layers(model, generator_for(seed, _LAYERS))
        return layers, lambda start, stop: _table_rows(model, seed, start, stop)
    random = np.random.RandomState(seed)
    limits = [(rows, np.sqrt(1 / rows)) for rows in model.table_rows]
    tables = [random.uniform(-limit, limit, (rows, model.width)) for rows, limit in limits]
    joined = torch.from_numpy(np.concatenate(tables).astype(np.float32))
    return _layers(model, random), lambda start, stop: joined[start:stop]


def _layers(model: DlrmModel, random: np.random.Generator | np.random.RandomState) -> Tensors:
    drawn = {}
    for name, (inputs, outputs) in model.layers.items():
        deviation = np.sqrt(2 / (inputs + outputs))
        drawn[f"{name}.weight"] = random.normal(0, deviation, (outputs, inputs)).T
        drawn[f"{name}.bias"] = random.normal(0, np.sqrt(1 / outputs), outputs)
    return {n: torch.from_numpy(np.ascontiguousarray(v, np.float32)) for n, v in drawn.items()}


def _table_rows(model: DlrmModel, seed: int, start: int, stop: int) -> Tensor:
    """Jumps into one stream, so the values do not depend on how the rows are split."""
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(_TABLE,)))
    # Each 64-bit draw makes two floats.
    draws, skipped = divmod(start * model.width, 2)
    random = np.random.Generator(bits.advance(draws))
    values = random.random(skipped + (stop - start) * model.width, dtype=np.float32)
    rows = values[skipped:].reshape(-1, model.width)
    first = 0
    for count in model.table_rows:
        table = rows[max(0, first - start) : max(0, first + count - start)]
        table -= 0.5
        table *= np.float32(2 * np.sqrt(1 / count))
        first += count
    return torch.from_numpy(rows)
