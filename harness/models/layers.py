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
from harness.models.loading import Cut, place
from harness.runtime.grid import Grid, Layout
from harness.runtime.protocol import Tensors

_M_MMAP_THRESHOLD = -3


class Streamed:
    """Layers that visit the devices in turn. The devices hold two at a time."""

    def __init__(self, grid: Grid, count: int, read: Callable[[int], Iterable[Cut]]) -> None:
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


class Spill:
    """Layers on disk, as the devices take them, so that a step converts nothing.

    The file has no name, so its space comes back however the process ends.
    """

    def __init__(self, folder: Path, layers: Iterable[Iterable[Cut]]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._layers = [[self._write(cut) for cut in layer] for layer in layers]
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"The layers cannot be offloaded to {folder}: {error.strerror}. "
                "Set recipe.offload_folder to a folder with room for them."
            ) from error

    def read(self, number: int) -> Iterator[Cut]:
        for written in self._layers[number]:
            yield Cut(written.name, list(self._map(written)), written.layout)

    def _write(self, cut: Cut) -> _Written:
        offset = self._file.seek(-self._file.tell() % mmap.ALLOCATIONGRANULARITY, 1)
        for block in cut.blocks:
            self._file.write(block.view(torch.uint8).numpy().data)
        first = cut.blocks[0]
        return _Written(cut.name, offset, (len(cut.blocks), *first.shape), first.dtype, cut.layout)

    def _map(self, written: _Written) -> Tensor:
        """For as long as the tensor lives, so that pages which were read do not stay resident."""
        size = torch.Size(written.shape).numel() * written.dtype.itemsize
        file = self._file.fileno()
        mapping = mmap.mmap(file, size, access=mmap.ACCESS_COPY, offset=written.offset)
        return torch.frombuffer(mapping, dtype=written.dtype).view(written.shape)


def keep_layers(
    grid: Grid, layers: Iterable[Iterable[Cut]], count: int, offload: str | None, folder: Path
) -> Iterable[Tensors]:
    """The result can be walked once for each step, and gives each layer on the devices."""
    if offload == "disk":
        # Else glibc keeps the freed blocks of past layers, over 1 GB for a 6B model.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        return Streamed(grid, count, Spill(folder, layers).read)
    if offload == "cpu":
        return Streamed(grid, count, [list(layer) for layer in layers].__getitem__)
    return [place(grid, layer) for layer in layers]
