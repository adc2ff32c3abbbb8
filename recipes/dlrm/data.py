"""Rows to batches of one shape."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.runtime.worker import Worker
from harness.training.shuffle import ShuffledRows
from harness.training.task import Batch
from recipes.dlrm.sources import Read, open_source
from recipes.dlrm.spec import DlrmSpec, Model


class Features:
    """What the model takes: ln(1 + count), and each hash as a row of the joined table."""

    def __init__(self, model: Model) -> None:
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
        """This rank's share of the batch at `first`. `weights` sum to 1 over all the ranks."""
        start = min(first + self._offset, end)
        rows = read(start, min(start + self._share, end))
        weights = np.zeros(self._share, np.float32)
        weights[: len(rows)] = 1 / min(self._size, end - first)
        if len(rows) < self._share:
            rows = np.concatenate([rows, np.zeros(self._share - len(rows), rows.dtype)])
        return self._features(rows) | {"weights": weights}
