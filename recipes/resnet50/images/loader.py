"""One rank's share of each batch of images, decoded ahead of use by a pool of threads."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.training.shuffle import generator_for
from recipes.resnet50.images import transforms
from recipes.resnet50.images.listing import ImageIndex

Batch = dict[str, NDArray[Any]]
BATCHES_AHEAD = 3


class ImageBatches:
    """What stands at a position of an epoch depends on the seed alone, not on ranks or workers."""

    def __init__(
        self,
        index: ImageIndex,
        *,
        training: bool,
        size: int,
        augment: bool,
        seed: int,
        global_batch: int,
        rank: int,
        ranks: int,
        workers: int,
    ) -> None:
        if global_batch % ranks:
            raise ValueError(f"a batch of {global_batch} does not divide among {ranks} ranks")
        self._images = index.train if training else index.held_out
        self._training = training
        self._size = size
        self._augment = augment
        self._seed = seed
        self._global_batch = global_batch
        self._share = global_batch // ranks
        self._rank = rank
        self._workers = max(workers, 1)
        self.batches_per_epoch = -(-len(self._images) // global_batch)

    def iterate(self, start_step: int = 0) -> Generator[Batch, None, None]:
        """Yield batches, endlessly for training and else once. Closing it stops its threads."""
        pool = ThreadPoolExecutor(self._workers, thread_name_prefix="images")
        try:
            started = self._start_batches(pool, start_step)
            ahead = deque(itertools.islice(started, BATCHES_AHEAD))
            while ahead:
                batch, loads = ahead.popleft()
                ahead.extend(itertools.islice(started, 1))
                for load in loads:
                    load.result()
                yield batch
        finally:
            pool.shutdown(cancel_futures=True)

    def _start_batches(
        self, pool: ThreadPoolExecutor, start_step: int
    ) -> Iterator[tuple[Batch, list[Future[None]]]]:
        if not self._training:
            in_order = np.arange(len(self._images))
            for step in range(start_step, self.batches_per_epoch):
                yield self._start_batch(pool, in_order, 0, step)
            return
        first_epoch, first_step = divmod(start_step, self.batches_per_epoch)
        for epoch in itertools.count(first_epoch):
            order = generator_for(self._seed, epoch).permutation(len(self._images))
            for step in range(first_step if epoch == first_epoch else 0, self.batches_per_epoch):
                yield self._start_batch(pool, order, epoch, step)

    def _start_batch(
        self, pool: ThreadPoolExecutor, order: NDArray[Any], epoch: int, step: int
    ) -> tuple[Batch, list[Future[None]]]:
        first = step * self._global_batch + self._rank * self._share
        images = np.zeros((self._share, self._size, self._size, 3), np.uint8)
        labels = np.zeros(self._share, np.int32)
        mask = (np.arange(first, first + self._share) < len(order)).astype(np.float32)
        loads = []
        for slot, position in enumerate(range(first, first + self._share)):
            # Training pads with the epoch's first images: batch norm sees masked ones too, and
            # black ones would skew its statistics.
            if mask[slot] or self._training:
                number = int(order[position % len(order)])
                labels[slot] = self._images.labels[number]
                loads.append(pool.submit(self._load, images[slot], number, epoch, position))
        return {"images": images, "labels": labels, "mask": mask}, loads

    def _load(self, target: NDArray[np.uint8], number: int, epoch: int, position: int) -> None:
        image = transforms.open_rgb(self._images.path(number))
        if not self._augment:
            image = transforms.plain_resize(image, self._size)
        elif self._training:
            random = generator_for(self._seed, epoch, position)
            image = transforms.random_crop_and_flip(image, self._size, random)
        else:
            image = transforms.centre_crop(image, self._size)
        target[...] = np.asarray(image)
