"""Saving: every rank writes its own rows, and rank 0 commits them."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter

from harness.checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    File,
    Manifest,
    Position,
    identity_of,
)
from harness.checkpoint.storage import Folder, root_of, step_name, steps_in
from harness.errors import WorkerError
from harness.redact import redact_json
from harness.runtime.protocol import PeerLost, Tensors
from harness.training.restore import describe
from harness.training.state import DeviceState
from harness.training.task import Task

_FILES = TypeAdapter(list[File])


class Saver:
    def __init__(self, task: Task, state: DeviceState) -> None:
        self._task = task
        self._state = state
        self._runtime, self._job = task.runtime, task.worker.job
        self._root = root_of(task.config)
        self._folder = self._root / "checkpoints"
        # Outside `checkpoints/`, which so lists only whole checkpoints.
        self._scratch = self._root / "checkpoints.partial"
        self._torn = {Folder(url).path for url in self._job.torn}
        self._latest = Folder(self._job.resume) if self._job.resume else None
        self._count_failures = self._runtime.compile(self._count_step)
        # Compile now what a save will run, since SIGTERM may ask for one at any step.
        self.on_any_rank(False)
        state.compile_fetches()

    def save_if_possible(self, position: Position) -> str:
        """What became of the training, as a sentence."""
        if not self._job.can_save:
            return "Nothing was saved, because the hosts share no storage."
        self.save(position)
        return f"Step {position.step} is saved in {self._latest}. Go on with train.resume=auto."

    def save(self, position: Position) -> None:
        final = self._folder / step_name(position.step)
        if self._latest and self._latest.path == final.path:
            return
        self._task.worker.reporter.at("checkpoint")
        # An object store cannot rename a folder. There the manifest alone commits.
        staged = self._scratch / final.name if final.local else final
        first = self._runtime.rank == 0
        try:
            self._on_all_ranks(lambda: self._clear(staged) if first else None)
            self._on_all_ranks(lambda: self._write_own_files(staged))
            self._on_all_ranks(lambda: self._commit(staged, final, position) if first else None)
        except _NotSaved as failure:
            with suppress(Exception):
                self._clear(staged)
            kept = f"{self._latest} is intact" if self._latest else "There is no earlier one"
            raise WorkerError(
                f"The checkpoint of step {position.step} could not be written to {self._root}: "
                f"{failure}. {kept}. Make room there or set train.checkpoint_root, then go on with "
                "train.resume=auto."
            ) from failure.__cause__
        self._latest = final
        self._torn.discard(final.path)

    def _on_all_ranks(self, work: Callable[[], None]) -> None:
        """Ends in a barrier, so that nothing is cleaned up while another rank still writes."""
        error = None
        try:
            work()
        except PeerLost:
            raise
        except Exception as caught:  # each fsspec backend has errors of its own
            error = caught
        anywhere = self.on_any_rank(error is not None)
        if error:
            raise _NotSaved(getattr(error, "strerror", None) or repr(error)) from error
        if anywhere:
            raise PeerLost("another rank could not write its part of the checkpoint")

    def on_any_rank(self, flag: bool) -> bool:
        runtime = self._runtime
        if runtime.ranks == 1:
            return flag
        flags = runtime.put({"flags": torch.full((len(runtime.blocks),), float(flag))}, split=True)
        return bool(runtime.fetch(self._count_failures({}, flags)["count"]))

    def _count_step(self, state: Tensors, inputs: Tensors) -> Tensors:
        return {"count": self._runtime.all_reduce([inputs["flags"].sum(0, keepdim=True)])[0]}

    def _clear(self, staged: Folder) -> None:
        staged.remove(MANIFEST)
        (self._scratch if staged.local else staged).remove()

    def _write_own_files(self, staged: Folder) -> None:
        files, failure = [], None
        for tensors, fields in self._own_pieces():
            # Fetching is in step with the other ranks, so it goes on after a failed write.
            if failure is None:
                data = safetensors.torch.save({n: t.contiguous() for n, t in tensors.items()})
                files.append(File(size=len(data), crc32=zlib.crc32(data), **fields))
                try:
                    staged.write(files[-1].name, data)
                except Exception as error:
                    failure = error
        if failure:
            raise failure
        staged.write(f"rank-{self._runtime.rank}.json", _FILES.dump_json(files))

    def _own_pieces(self) -> Iterator[tuple[Tensors, dict[str, Any]]]:
        if self._runtime.rank == 0:
            yield self._state.fetch_whole(), {"name": "whole.safetensors"}
        for number, (name, rows) in enumerate(self._state.rows.items()):
            for start, piece in self._state.fetch_rows(name) if rows.saved else ():
                span = {"tensor": name, "start": start, "stop": start + len(piece)}
                yield {name: piece}, {"name": f"rows-{number}-{start:010d}.safetensors", **span}

    def _commit(self, staged: Folder, final: Folder, position: Position) -> None:
        files = []
        for rank in range(self._runtime.ranks):
            files += _FILES.validate_json(staged.read(f"rank-{rank}.json"))
            staged.remove(f"rank-{rank}.json")
        config, state = self._task.config, self._state
        held = {name: state.tensors[name] for name in state.whole} | state.rows
        manifest = Manifest(
            format=FORMAT,
            position=position,
            global_batch=self._task.worker.global_batch,
            steps_per_epoch=self._task.steps_per_epoch,
            identity=identity_of(config),
            config=redact_json(config.model_dump(mode="json", by_alias=True)),
            tensors=describe(held),
            files=files,
        )
        staged.write(MANIFEST, manifest.model_dump_json(indent=1).encode())
        if final.local:
            self._discard(final)
            final.fs.makedirs(self._folder.path, exist_ok=True)
            Path(staged.path).rename(final.path)
        self._prune(position.step)

    def _prune(self, step: int) -> None:
        """Later steps, left by a run that went further, are not this run's to remove."""
        earlier = [folder for number, folder in steps_in(self._folder).items() if number < step]
        whole = [folder for folder in earlier if folder.path not in self._torn]
        kept = whole[: self._task.config.train.checkpoint_keep - 1]
        for folder in earlier:
            if folder not in kept:
                self._discard(folder)
        self._scratch.remove()

    def _discard(self, checkpoint: Folder) -> None:
        """In one move, so that a kill midway leaves nothing that looks whole."""
        if not checkpoint.local:
            self._clear(checkpoint)
        elif Path(checkpoint.path).exists():
            Path(checkpoint.path).rename(f"{self._scratch.path}/old-{checkpoint.name}")


class _NotSaved(Exception):
    pass
