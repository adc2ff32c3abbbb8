"""Reads a checkpoint of any of the three families as canonical tensors, one at a time."""

import mmap
from pathlib import Path

import torch

from harness.models.weights.config import CODEGEN_BLOCKS, read_architecture
from harness.models.weights.layout import PROJECTIONS, locate, module_of
from harness.models.weights.stored import StoredTensor

_CODEGEN_ORDER = ("query", "value", "key")


class Weights:
    """A model folder. Opening it checks every name and shape, and reads no weight.

    A read maps only its own tensor, and unmaps it when done, so the file's pages never add up in
    this process's memory. Any thread may read.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.architecture = read_architecture(self.folder)
        self.shapes = self.architecture.shapes()
        self.stored = locate(self.folder, self.architecture)

    def read(
        self,
        name: str,
        dtype: torch.dtype = torch.float32,
        *,
        axis: int = 0,
        start: int = 0,
        stop: int | None = None,
    ) -> torch.Tensor:
        """Return a new contiguous CPU tensor: `name`, or `start:stop` of it along `axis`.

        As in a Python slice, a range that passes the end is cut there: pad a vocabulary after.
        """
        part = self.view(name, axis=axis, start=start, stop=stop)
        return torch.empty(part.shape, dtype=dtype).copy_(part)

    def view(
        self, name: str, *, axis: int = 0, start: int = 0, stop: int | None = None
    ) -> torch.Tensor:
        """Map a tensor or a slice of it as it is stored, without a copy where possible."""
        shape, module = self.shapes[name], module_of(name)
        part = [slice(None)] * len(shape)
        part[axis] = slice(start, stop)
        stored = _map(self.stored[name])
        if module in PROJECTIONS:
            rows = self._rows(module)[tuple(part[-2:])]
            return stored[:, part[0]][rows].permute(2, 0, 1) if len(shape) == 3 else stored[rows]
        canonical = stored if module == "embedding" else stored.t()
        return (canonical.unflatten(0, shape[:2]) if len(shape) == 3 else canonical)[tuple(part)]

    def _rows(self, projection: str) -> torch.Tensor:
        """Return the stored matrix's row for each [head, entry] of the query, key or value."""
        model = self.architecture
        if model.family == "gptj":
            return torch.arange(model.width).view(model.heads, -1)
        fused = torch.arange(3 * model.width)
        if model.family == "codegen":
            blocks = fused.view(CODEGEN_BLOCKS, 3, -1)[:, _CODEGEN_ORDER.index(projection)]
            return blocks.reshape(model.heads, -1)
        rows = fused.view(model.heads, 3, -1)[:, PROJECTIONS.index(projection)]
        if projection == "value":
            return rows
        # NeoX rotates entry i with entry i + half. The same order in queries and keys keeps q.k.
        pairs = torch.arange(model.rotary_size).view(2, -1).t().flatten()
        return torch.cat([rows[:, pairs], rows[:, model.rotary_size :]], dim=1)


def _map(stored: StoredTensor) -> torch.Tensor:
    """The mapping lasts as long as the tensor and its views. Writes do not reach the file."""
    lead = stored.offset % mmap.ALLOCATIONGRANULARITY
    with stored.path.open("rb") as file:
        mapping = mmap.mmap(
            file.fileno(), lead + stored.span, access=mmap.ACCESS_COPY, offset=stored.offset - lead
        )
    flat = torch.frombuffer(mapping, dtype=getattr(torch, stored.dtype), offset=lead)
    return flat.as_strided(stored.shape, stored.strides)
