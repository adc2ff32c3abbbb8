"""DLRM's sources of rows, which each read any range in one form, and batches of those rows."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.runtime.worker import Worker
from harness.training.shuffle import ShuffledRows, generator_for
from harness.training.task import Batch
from recipes.dlrm.criteo import ParsedClicks
from recipes.dlrm.spec import DlrmModel, DlrmSpec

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


def _row_type(model: DlrmModel, dense: str) -> np.dtype[Any]:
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

    def __init__(self, model: DlrmModel, seed: int) -> None:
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

    def __init__(self, model: DlrmModel, rows: int, seed: int, batch: int) -> None:
        random = np.random.RandomState(seed)
        self._rows = np.zeros(rows, _row_type(model, "f4"))
        for start in range(0, rows, batch):
            samples = self._rows[start : start + batch]
            samples["dense"] = random.rand(*samples["dense"].shape)
            for table, height in enumerate(model.table_rows):
                for sample in samples:
                    size = int(np.round(max(1.0, random.rand() * min(height, model.bag_size))))
                    ids = np.unique(np.round(random.rand(size) * (height - 1)))
                    sample["sparse"][table, : len(ids)] = ids
                    sample["bag"][table] = len(ids)
            samples["label"] = random.rand(len(samples))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._rows[start:stop]


class Features:
    """What the model takes: ln(1 + count), and each hash as a row of the joined table."""

    def __init__(self, model: DlrmModel) -> None:
        self._sizes = np.array(model.table_rows, np.uint32)[:, None]
        self._offsets = (np.cumsum(self._sizes) - self._sizes[:, 0]).astype(np.uint32)[:, None]

    def __call__(self, rows: NDArray[Any]) -> dict[str, NDArray[Any]]:
        dense = rows["dense"].astype(np.float32)
        if rows["dense"].dtype.kind == "i":
            dense = np.log1p(np.maximum(dense, 0))
        hashes = rows["sparse"].reshape(len(rows), len(self._sizes), -1)
        features = {
            "dense": dense,
            "ids": (hashes % self._sizes + self._offsets).view(np.int32),
            "labels": rows["label"].astype(np.float32),
        }
        if hashes.shape[2] > 1:
            in_bag = np.arange(hashes.shape[2]) < rows["bag"][:, :, None]
            features["in_bag"] = in_bag.astype(np.float32)
        return features


class Batches:
    def __init__(self, worker: Worker, spec: DlrmSpec) -> None:
        prepared, self._seed = worker.job.prepared, worker.config.seed
        self._size = worker.global_batch
        self._share = self._size // worker.runtime.ranks
        self._offset = worker.runtime.rank * self._share
        self._read = open_source(spec, prepared["cache"], self._seed, self._size)
        self._features = Features(spec.model)
        self._shuffles = spec.data.shuffle
        self._training_rows = spec.data.training_rows(prepared["rows"])
        self.held_out_rows: int = prepared["rows"] - self._training_rows
        self.per_epoch = -(-self._training_rows // self._size)

    def training(self, start: int) -> Iterator[Batch]:
        shuffled = ShuffledRows(self._read, self._training_rows, self._seed)
        for number in count(start):
            epoch, within = divmod(number, self.per_epoch)
            read = partial(shuffled.take, epoch) if self._shuffles else self._read
            yield self._batch(read, within * self._size, self._training_rows)

    def held_out(self) -> Iterator[Batch]:
        end = self._training_rows + self.held_out_rows
        for first in range(self._training_rows, end, self._size):
            yield self._batch(self._read, first, end)

    def _batch(self, read: Read, first: int, end: int) -> Batch:
        """Return this rank's share of the batch at `first`. `weights` sum to 1 over ranks."""
        start = min(first + self._offset, end)
        rows = read(start, min(start + self._share, end))
        weights = np.zeros(self._share, np.float32)
        weights[: len(rows)] = 1 / min(self._size, end - first)
        if len(rows) < self._share:
            rows = np.concatenate([rows, np.zeros(self._share - len(rows), rows.dtype)])
        return self._features(rows) | {"weights": weights}
