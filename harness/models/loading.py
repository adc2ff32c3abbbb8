"""From a checkpoint's tensors to the blocks that the devices hold, one tensor at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from harness.models.sharding import shard_axes
from harness.models.weights.reader import Weights
from harness.runtime.grid import SHARDS, Grid, Layout
from harness.runtime.protocol import Tensors

_INT8_MAX = 127


class HostWeight(NamedTuple):
    """A weight on the host: a block for each shard, or one that every device holds."""

    name: str
    blocks: list[Tensor]
    layout: Layout


class Loader:
    def __init__(
        self, weights: Weights, dtype: torch.dtype, shards: int = 1, int8: bool = False
    ) -> None:
        self.model = weights.architecture
        self._dtype = dtype
        self._weights = weights
        self._shards = shards
        self._int8 = int8
        self._axes = shard_axes(self.model.outer_shapes() | self.model.layer_shapes())

    def outer(self) -> Iterator[HostWeight]:
        """The embedding and the head are never quantised: their errors would reach every logit."""
        for name in self.model.outer_shapes():
            yield self._shard(name, self._weights.view(name), self._axes.get(name), self._dtype)

    def layer(self, number: int) -> Iterator[HostWeight]:
        for name in self.model.layer_shapes():
            tensor = _without_heads(name, self._weights.view(f"layers.{number}.{name}"))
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
    """Whole steps and a scale for each output, taken before sharding, so that splits agree."""
    scale = (matrix.abs().amax(0).float() / _INT8_MAX).clamp(min=torch.finfo().tiny)
    return (matrix / scale).round_().to(torch.int8), scale


def _without_heads(name: str, tensor: Tensor) -> Tensor:
    """[heads, head size] becomes one axis, so that every matrix has two and every bias one."""
    if name == "output.weight":
        return tensor.flatten(0, 1)
    return tensor.flatten(-2) if name.startswith(("query", "key", "value")) else tensor
