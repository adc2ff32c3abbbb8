"""XLA with one process for each host. Tensors are whole, and the compiler shards the program."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla import _XLAC

from harness.runtime.grid import Grid
from harness.runtime.protocol import Tensors
from harness.runtime.xla.mesh import MeshGrid
from harness.runtime.xla.replicas import XlaRuntime


class SpmdRuntime(XlaRuntime):
    def _locate(self) -> None:
        self.rank, self.ranks = xr.process_index(), xr.process_count()
        self.devices, self.parts = xr.global_runtime_device_count(), 1
        # Named like TPU:5, by global ordinal, which is also the position in the mesh.
        self.blocks = [int(name.partition(":")[2]) for name in _XLAC._xla_get_runtime_devices()]
        self._mesh = xs.Mesh(list(range(self.devices)), (self.devices,), ("rows",))

    def _spec(self, tensor: Tensor, split: bool) -> tuple[str | None, ...]:
        return tuple("rows" if split and axis == 0 else None for axis in range(tensor.dim()))

    def put(self, arrays: Mapping[str, Any], split: bool) -> Tensors:
        placed = {}
        for name, array in arrays.items():
            tensor = torch.as_tensor(array).contiguous()
            shards = tensor.chunk(len(self.blocks)) if split else [tensor] * len(self.blocks)
            sharding = self._mesh.get_op_sharding(self._spec(tensor, split))
            placed[name] = _XLAC._global_tensor_from_cpu_shards(list(shards), sharding)
        return placed

    def fetch(self, tensor: Tensor, split: bool = False) -> Tensor:
        if not split or self.devices == 1:
            return tensor.cpu()
        xm.wait_device_ops()  # reading shards does not wait for the step that makes them
        return torch.cat([shard for shard, _ in _XLAC._get_local_shards([tensor])[0]])

    def grid(self, shards: int) -> Grid:
        return MeshGrid(self.devices // shards, shards, self.blocks, self._by_shapes)

    def _lay_out(self, tensors: Tensors, split: Collection[str]) -> None:
        """Results keep the layout of the arguments, so that the next step can take them."""
        pending = _XLAC._check_tensor_need_materialization(list(tensors.values()))
        for (name, tensor), is_new in zip(tensors.items(), pending, strict=True):
            if is_new:
                self._mark(tensor, name in split)

    def _mark(self, tensor: Tensor, split: bool) -> Tensor:
        xs.mark_sharding(tensor, self._mesh, self._spec(tensor, split))
        return tensor

    # Without these marks the compiler may prefer to move a table to the ids.
    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._relaid(tensor, split=False)

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        return self._relaid(tensor, split=True)

    def _relaid(self, tensor: Tensor, split: bool) -> Tensor:
        # A mark on an argument itself would move its data, so it goes on a computed copy.
        return self._mark(tensor * 1, split) if self.devices > 1 else tensor

    def on_each_block(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        if self.devices == 1:
            return function(*tensors)
        blocks = [
            xs.enable_manual_sharding(tensor, self._spec(tensor, True), mesh=self._mesh)
            for tensor in tensors
        ]
        block = function(*(block.global_tensor for block in blocks))
        shape = (len(block) * self.devices, *block.shape[1:])
        spec = self._spec(block, True)
        return xs.disable_manual_sharding(block, spec, shape, mesh=self._mesh).global_tensor

    def peak_bytes(self) -> None:
        """torch_xla refuses the question for the SPMD device, and takes no other's name."""

    def describe_device(self) -> str:
        return _XLAC._xla_get_runtime_devices()[0].partition(":")[0]
