"""First weights. A table of n rows is uniform in ±sqrt(1/n), and layers are normal."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from harness.runtime.protocol import Tensors
from harness.training.shuffle import generator_for
from recipes.dlrm.spec import DlrmSpec, Model

TableRows = Callable[[int, int], Tensor]
# Streams of the seed. The shuffle's are numbered by epoch from 0.
_LAYERS, _TABLE = 2**31, 2**31 + 1


def initial_weights(spec: DlrmSpec, seed: int) -> tuple[Tensors, TableRows]:
    """The layers, and a function that gives any rows of the tables joined end to end."""
    model = spec.model
    if spec.init == "streams":
        layers = _layers(model, generator_for(seed, _LAYERS))
        return layers, lambda start, stop: _table_rows(model, seed, start, stop)
    random = np.random.RandomState(seed)
    limits = [(rows, np.sqrt(1 / rows)) for rows in model.table_rows]
    tables = [random.uniform(-limit, limit, (rows, model.width)) for rows, limit in limits]
    joined = torch.from_numpy(np.concatenate(tables).astype(np.float32))
    return _layers(model, random), lambda start, stop: joined[start:stop]


def _layers(model: Model, random: np.random.Generator | np.random.RandomState) -> Tensors:
    drawn = {}
    for name, (inputs, outputs) in model.layers.items():
        deviation = np.sqrt(2 / (inputs + outputs))
        drawn[f"{name}.weight"] = random.normal(0, deviation, (outputs, inputs)).T
        drawn[f"{name}.bias"] = random.normal(0, np.sqrt(1 / outputs), outputs)
    return {n: torch.from_numpy(np.ascontiguousarray(v, np.float32)) for n, v in drawn.items()}


def _table_rows(model: Model, seed: int, start: int, stop: int) -> Tensor:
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
