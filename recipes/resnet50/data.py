"""Batches of `images`, `labels` and a `mask`: fake ones, or an image folder's."""

import itertools
import os
from collections.abc import Iterator

import numpy as np

from harness.runtime.protocol import Tensors
from harness.runtime.worker import Worker
from harness.training.shuffle import generator_for
from harness.training.task import Batch
from recipes.resnet50.images.listing import list_images
from recipes.resnet50.images.loader import ImageBatches
from recipes.resnet50.spec import ResNetSpec

# Upstream's stand-in for the size of ImageNet.
FAKE_EPOCH_IMAGES = 1_200_000
CPU_FAKE_EPOCH_STEPS = 10
_TRAINING, _HELD_OUT = 0, 1


class FakeImages:
    """One batch to train on and another to evaluate on. Each goes to the device once."""

    def __init__(self, worker: Worker, spec: ResNetSpec) -> None:
        self._worker = worker
        self._spec = spec
        # A CPU would take days over an epoch. It stops early, and follows the same schedule.
        self.full_epoch = max(1, FAKE_EPOCH_IMAGES // worker.global_batch)
        on_cpu = worker.job.placement.device == "cpu"
        self.per_epoch = CPU_FAKE_EPOCH_STEPS if on_cpu else self.full_epoch
        kind = "all-zero images" if spec.data.fake == "zeros" else "random images and labels"
        self.description = f"one fake batch of {kind}, repeated, so accuracy means nothing"

    def training(self, start: int) -> Iterator[Batch]:
        return itertools.repeat(self._batch(_TRAINING))

    def held_out(self) -> Iterator[Batch]:
        yield self._batch(_HELD_OUT)

    def _batch(self, stream: int) -> Tensors:
        worker, runtime, size = self._worker, self._worker.runtime, self._spec.data.size
        share = worker.global_batch // runtime.ranks
        images, labels = np.zeros((share, 3, size, size), np.float32), np.zeros(share, np.int32)
        for slot in range(share) if self._spec.data.fake == "random" else ():
            # A stream for each place in the global batch, whichever rank holds it.
            random = generator_for(worker.config.seed, stream, runtime.rank * share + slot)
            labels[slot] = random.integers(self._spec.classes)
            random.standard_normal(dtype=np.float32, out=images[slot])
        batch = {"images": images, "labels": labels, "mask": np.ones(share, np.float32)}
        return runtime.put(batch, split=True)


class FolderImages:
    def __init__(self, worker: Worker, spec: ResNetSpec) -> None:
        assert spec.data.path
        index, runtime = list_images(spec.data.path), worker.runtime
        ranks_here = runtime.ranks // worker.job.placement.host_count
        self._training, self._held_out = (
            ImageBatches(
                index,
                training=training,
                size=spec.data.size,
                augment=spec.data.augment,
                seed=worker.config.seed,
                global_batch=worker.global_batch,
                rank=runtime.rank,
                ranks=runtime.ranks,
                workers=spec.data.workers or len(os.sched_getaffinity(0)) // ranks_here,
            )
            for training in (True, False)
        )
        self.per_epoch = self.full_epoch = self._training.batches_per_epoch
        self.description = str(index)

    def training(self, start: int) -> Iterator[Batch]:
        return self._training.iterate(start)

    def held_out(self) -> Iterator[Batch]:
        return self._held_out.iterate()
