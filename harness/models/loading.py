"""From a checkpoint's tensors to the devices, and where layers are offloaded between steps."""

import ctypes
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from harness.errors import InputError
from harness.models.architecture import module_of, without_heads
from harness.models.families import FAMILIES
from harness.models.weights.reader import Weights
from harness.runtime.grid import SHARDS, Grid, Layout
from harness.runtime.protocol import Tensors

_INT8_MAX = 127
_M_MMAP_THRESHOLD = -3


class HostWeight(NamedTuple):
    """A weight on the host: a block for each shard, or one that every device holds."""

    name: str
    blocks: list[Tensor]
    layout: Layout


class Loader:
    """`model` is the one that the devices run, which may have more KV heads than the checkpoint."""

    def __init__(
        self, weights: Weights, dtype: torch.dtype, shards: int = 1, int8: bool = False
    ) -> None:
        self.model = weights.architecture.sharded(shards)
        self._dtype = dtype
        self._weights = weights
        self._shards = shards
        self._int8 = int8
        self._axes = FAMILIES[self.model.family].shard_axes(self.model)

    def outer(self) -> Iterator[HostWeight]:
        """The embedding and the head are never quantised: their errors would reach every logit."""
        for name in self.model.outer_shapes():
            yield self._shard(name, self._weights.view(name), self._axes.get(name), self._dtype)

    def layer(self, number: int) -> Iterator[HostWeight]:
        for name, shape in self.model.layer_shapes().items():
            tensor = self._weights.view(f"layers.{number}.{name}")
            if module_of(name) in ("key", "value") and tensor.shape != shape:
                tensor = tensor.repeat_interleave(shape[-2] // tensor.shape[-2], dim=-2)
            tensor = tensor.reshape(without_heads(name, shape))
            axis = self._axes.get(name)
            if self._int8 and tensor.dim() == 2:
                steps, scale = quantise(tensor)
                yield self._shard(name, steps, axis, torch.int8)
                scale_name = name.replace(".weight", ".scale")
                yield self._shard(scale_name, scale, axis if axis == -1 else None, torch.float32)
            else:
                yield self._shard(name, tensor, axis, self._dtype)

    def _shard(self, name: str, tensor: Tensor, axis: int | None, dtype: torch.dtype) -> HostWeight:
        """An axis that does not divide, which only the vocabulary can be, is padded with zeros."""
        layout: list[str | None] = [None] * tensor.dim()
        if axis is None:
            return HostWeight(
                name, [torch.empty(tensor.shape, dtype=dtype).copy_(tensor)], tuple(layout)
            )
        layout[axis], shape = SHARDS, list(tensor.shape)
        shape[axis] = -(-shape[axis] // self._shards)
        blocks = [torch.zeros(shape, dtype=dtype) for _ in range(self._shards)]
        for block, part in zip(blocks, tensor.split(shape[axis], axis), strict=False):
            block.narrow(axis, 0, part.shape[axis]).copy_(part)
        return HostWeight(name, blocks, tuple(layout))


def place(grid: Grid, weights: Iterable[HostWeight]) -> Tensors:
    return {weight.name: grid.put(weight.blocks, weight.layout) for weight in weights}


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values and a scale for each output. Unsharded input makes all splits agree."""
    scale = (matrix.abs().amax(0).float() / _INT8_MAX).clamp(min=torch.finfo().tiny)
    return (matrix / scale).round_().to(torch.int8), scale


class StreamedLayers:
    """Offloaded layers pass through the devices, which hold two at a time."""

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
    """Layers are kept on disk as the devices take them, so that a step converts nothing.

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
        """Map a weight only while its tensor lives, so that its pages do not stay resident."""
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
    """Return an iterable that gives each layer on the devices, once for each step."""
    if offload == "disk":
        # Else glibc keeps the freed blocks of past layers, over 1 GB for a 6B model.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        return StreamedLayers(grid, count, DiskOffload(folder, layers).read)
    if offload == "cpu":
        return StreamedLayers(grid, count, [list(layer) for layer in layers].__getitem__)
    return [place(grid, layer) for layer in layers]
