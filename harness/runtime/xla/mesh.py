"""The grid under SPMD: a 2-D mesh over the devices of one host."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch import Tensor
from torch_xla import _XLAC

from harness.runtime.grid import REPLICAS, SHARDS, Laid, Layout, PerDevice
from harness.runtime.protocol import Step, Tensors


class MeshGrid:
    def __init__(
        self, replicas: int, shards: int, devices: list[int], build: Callable[[Step], Step]
    ) -> None:
        """`devices` has the ordinals of this host's, in the order that they take their blocks."""
        self.replicas = self.copies = replicas
        self.shards = shards
        self._sides = {None: 1, REPLICAS: replicas, SHARDS: shards}
        self._places = [divmod(ordinal, shards) for ordinal in devices]
        self._mesh = xs.Mesh(list(range(replicas * shards)), (replicas, shards), (REPLICAS, SHARDS))
        self._build = build

    def put(self, blocks: Sequence[Tensor], layout: Layout) -> Tensor:
        blocks = [block.contiguous() for block in blocks]
        side = 1 if SHARDS in layout else 0
        held = [blocks[place[side] % len(blocks)] for place in self._places]
        sharding = self._mesh.get_op_sharding(self._spec(layout))
        return _XLAC._global_tensor_from_cpu_shards(held, sharding, self._whole(held[0], layout))

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def compile(self, step: Step, layouts: Mapping[str, Layout]) -> Step:
        def laid_out(state: Tensors, inputs: Tensors) -> Tensors:
            outputs = step(state, inputs)
            tensors = state | outputs
            pending = _XLAC._check_tensor_need_materialization(list(tensors.values()))
            for (name, tensor), is_new in zip(tensors.items(), pending, strict=True):
                if is_new:
                    layout = layouts.get(name, (None,) * tensor.dim())
                    xs.mark_sharding(tensor, self._mesh, self._spec(layout))
            return outputs

        return self._build(laid_out)

    def on_each_device(
        self, function: PerDevice, arguments: Sequence[Laid], results: Sequence[Layout]
    ) -> Sequence[Tensor]:
        if len(self._places) == 1:
            return function(*(tensor for tensor, _ in arguments))
        own = [
            xs.enable_manual_sharding(tensor, self._spec(layout), mesh=self._mesh).global_tensor
            for tensor, layout in arguments
        ]
        return [
            xs.disable_manual_sharding(
                block, self._spec(layout), self._whole(block, layout), mesh=self._mesh
            ).global_tensor
            for block, layout in zip(function(*own), results, strict=True)
        ]

    def wait(self) -> None:
        xm.wait_device_ops()

    def bytes_held(self, tensor: Tensor) -> list[int]:
        self.wait()
        return [block.nbytes for block, _ in _XLAC._get_local_shards([tensor])[0]]

    def _spec(self, layout: Layout) -> Layout:
        return tuple(side if self._sides[side] > 1 else None for side in layout)

    def _whole(self, block: Tensor, layout: Layout) -> torch.Size:
        sizes = zip(block.shape, layout, strict=True)
        return torch.Size(size * self._sides[side] for size, side in sizes)
