"""Where the layers' weights live between steps: on the devices, in host memory or on disk."""

import ctypes
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from harness.errors import InputError
from harness.models.loading import HostWeight, place
from harness.runtime.grid import Grid, Layout
from harness.runtime.protocol import Tensors

_M_MMAP_THRESHOLD = -3


class StreamedLayers:
    """Layers that visit the devices in turn. The devices hold two at a time."""

    def __init__(self, grid: Grid, count: int, read: Callable[[int], Iterable[HostWeight]]) -> None:
        self._grid = grid
        self._count = count
        self._read = read

    def __iter__(self) -> Iterator[Tensors]:
        weights: Tensors = {}
        for number in range(self._count):
            # The caller has started the layer before, which runs while this one is copied.
            arriving = place(self._grid, self._read(number))
            self._grid.wait()
            weights.clear()
            weights = arriving
            yield weights


class _Written(NamedTuple):
    name: str
    offset: int
    # Of the blocks, stacked.
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout


class DiskOffload:
    """Layers on disk, as the devices take them, so that a step converts nothing.

    The file has no name, so its space comes back however the process ends.
    """

    def __init__(self, folder: Path, layers: Iterable[Iterable[HostWeight]]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._layers = [[self._write(weight) for weight in layer] for layer in layers]
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"The layers cannot be offloaded to {folder}: {error.strerror}. "
                "Set recipe.offload_folder to a folder with room for them."
            ) from error

    def read(self, number: int) -> Iterator[HostWeight]:
        for written in self._layers[number]:
            yield HostWeight(written.name, list(self._map(written)), written.layout)

    def _write(self, weight: HostWeight) -> _Written:
        offset = self._file.seek(-self._file.tell() % mmap.ALLOCATIONGRANULARITY, 1)
        for block in weight.blocks:
            self._file.write(block.view(torch.uint8).numpy().data)
        first = weight.blocks[0]
        return _Written(
            weight.name, offset, (len(weight.blocks), *first.shape), first.dtype, weight.layout
        )

    def _map(self, written: _Written) -> Tensor:
        """For as long as the tensor lives, so that pages which were read do not stay resident."""
        size = torch.Size(written.shape).numel() * written.dtype.itemsize
        file = self._file.fileno()
        mapping = mmap.mmap(file, size, access=mmap.ACCESS_COPY, offset=written.offset)
        return torch.frombuffer(mapping, dtype=written.dtype).view(written.shape)


def keep_layers(
    grid: Grid,
    layers: Iterable[Iterable[HostWeight]],
    count: int,
    offload: str | None,
    folder: Path,
) -> Iterable[Tensors]:
    """The result can be walked once for each step, and gives each layer on the devices."""
    if offload == "disk":
        # Else glibc keeps the freed blocks of past layers, over 1 GB for a 6B model.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        return StreamedLayers(grid, count, DiskOffload(folder, layers).read)
    if offload == "cpu":
        return StreamedLayers(grid, count, [list(layer) for layer in layers].__getitem__)
    return [place(grid, layer) for layer in layers]
