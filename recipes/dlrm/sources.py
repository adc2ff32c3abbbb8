"""Where samples come from. Each source reads any range of its rows, in one common form."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.training.shuffle import generator_for
from recipes.dlrm.criteo import ParsedClicks
from recipes.dlrm.spec import DlrmSpec, Model

# Structured rows. `dense` holds counts if it is an integer field, and else values to use as they
# are. `sparse` holds hashes, [tables] or [tables, bag size]; `bag` says how many of them count.
Read = Callable[[int, int], NDArray[Any]]

_BLOCK = 1024
_CLICKS, _SIGNAL = 2**31 + 2, 2**31 + 3
_MEAN_COUNT = 3.0
_BASE_LOGIT = -1.4


def open_source(spec: DlrmSpec, cache: list[str], seed: int, batch: int) -> Read:
    if spec.data.path:
        return ParsedClicks(cache).read
    if spec.data.generator == "upstream":
        return UpstreamRandom(spec.model, spec.data.rows, seed, batch).read
    return SyntheticClicks(spec.model, seed).read


def _row_type(model: Model, dense: str) -> np.dtype[Any]:
    tables = len(model.table_rows)
    return np.dtype(
        [
            ("label", "f4"),
            ("dense", dense, (model.bottom[0],)),
            ("sparse", "u4", (tables, model.bag_size)),
            ("bag", "u4", (tables,)),
        ]
    )


class SyntheticClicks:
    """Ids are skewed as in real logs. A click depends on the counts and on the ids."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self._seed = seed
        self._type = _row_type(model, "i4")
        features = model.bottom[0]
        self._dense_effect = generator_for(seed, _SIGNAL).normal(0, features**-0.5, features)
        self._block = lru_cache(maxsize=2)(self._make_block)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        first = start // _BLOCK
        blocks = [self._block(n) for n in range(first, max(first + 1, -(-stop // _BLOCK)))]
        joined = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return joined[start - first * _BLOCK : stop - first * _BLOCK]

    def _make_block(self, number: int) -> NDArray[Any]:
        random, rows = generator_for(self._seed, _CLICKS, number), np.empty(_BLOCK, self._type)
        sizes = np.array(self._model.table_rows, np.float32)[:, None]
        rows["dense"] = random.exponential(_MEAN_COUNT, rows["dense"].shape)
        # Log-uniform ranks: a few ids are common, and the tail reaches every row.
        ranks = np.exp(random.random(rows["sparse"].shape, np.float32) * np.log1p(sizes)) - 1
        rows["sparse"] = ranks
        rows["bag"] = random.integers(1, self._model.bag_size + 1, rows["bag"].shape)
        counts = np.log1p(rows["dense"]) - np.log(_MEAN_COUNT)
        # Each table's first id adds or takes a fixed amount, by its parity.
        signs = 1.0 - 2.0 * (rows["sparse"][:, :, 0] & 1)
        logit = 1.5 * (counts * self._dense_effect).sum(1) + signs.sum(1) / np.sqrt(len(sizes))
        rows["label"] = random.logistic(size=_BLOCK) < logit + _BASE_LOGIT
        return rows


class UpstreamRandom:
    """The reference implementation's random data, draw for draw. Its order depends on the batch."""

    def __init__(self, model: Model, rows: int, seed: int, batch: int) -> None:
        random = np.random.RandomState(seed)
        self._rows = np.zeros(rows, _row_type(model, "f4"))
        for start in range(0, rows, batch):
            samples = self._rows[start : start + batch]
            samples["dense"] = random.rand(*samples["dense"].shape)
            for table, count in enumerate(model.table_rows):
                for sample in samples:
                    size = int(np.round(max(1.0, random.rand() * min(count, model.bag_size))))
                    ids = np.unique(np.round(random.rand(size) * (count - 1)))
                    sample["sparse"][table, : len(ids)] = ids
                    sample["bag"][table] = len(ids)
            samples["label"] = random.rand(len(samples))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._rows[start:stop]
