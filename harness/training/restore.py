"""Reading a checkpoint's tensors, on any number of devices."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial

import safetensors.torch
import torch
from torch import Tensor

from harness.checkpoint.manifest import File, Position, differences
from harness.checkpoint.storage import Folder, Torn, read_file, read_manifest
from harness.errors import InputError
from harness.runtime.protocol import Tensors
from harness.training.task import InitialState, Rows, Task


class Checkpoint:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        # Pieces that are read seldom line up with the files, so the last file is wanted again.
        self._load = lru_cache(maxsize=1)(self._load_file)

    def whole(self) -> Tensors:
        files = [file for file in self.manifest.files if file.tensor is None]
        return {name: tensor for file in files for name, tensor in self._load(file).items()}

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        files = [f for f in self.manifest.files if f.tensor == name]
        pieces = [
            self._load(file)[name][max(0, start - file.start) : stop - file.start]
            for file in sorted(files, key=lambda file: file.start)
            if file.start < stop and start < file.stop
        ]
        if sum(map(len, pieces)) != stop - start:
            raise InputError(f"{self.folder} lacks some of rows {start} to {stop} of {name}.")
        return torch.cat(pieces)

    def _load_file(self, file: File) -> Tensors:
        try:
            return safetensors.torch.load(read_file(self.folder, file))
        except Torn as torn:
            raise InputError(f"The checkpoint {self.folder} is torn: {torn}.") from None


def describe(state: Mapping[str, Tensor | Rows]) -> dict[str, str]:
    """The type and shape of whatever is saved."""
    return {
        name: f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}"
        for name, item in state.items()
        if not isinstance(item, Rows) or item.saved
    }


def restore(task: Task) -> tuple[InitialState, Position]:
    """The state to start from: the checkpoint's if the job has one, else the task's own."""
    initial = task.initial_state()
    if not task.worker.job.resume:
        return initial, Position()
    checkpoint = Checkpoint(Folder(task.worker.job.resume))
    manifest = checkpoint.manifest
    if different := differences(manifest.tensors, describe(initial)):
        raise InputError(f"{checkpoint.folder} is from another model: {'; '.join(different[:8])}.")
    rows = {
        name: replace(item, initial=partial(checkpoint.rows, name))
        for name, item in initial.items()
        if isinstance(item, Rows) and item.saved
    }
    # With another batch size, go on from the batch that holds the next sample.
    epoch, taken = divmod(manifest.position.batches, manifest.steps_per_epoch)
    within = min(taken * manifest.global_batch // task.worker.global_batch, task.steps_per_epoch)
    position = Position(step=manifest.position.step, batches=epoch * task.steps_per_epoch + within)
    return {**initial, **checkpoint.whole(), **rows}, position
