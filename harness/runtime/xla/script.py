"""Running code that was written for stock `xmp.spawn`."""

import multiprocessing.spawn
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

from harness.errors import ConfigError, InputError, WorkerError
from harness.runtime.ranks import Ranks
from harness.runtime.worker import Worker
from harness.runtime.xla.lockstep import CpuLockstep
from harness.runtime.xla.script_collectives import isolate_collectives
from harness.runtime.xla.script_syncs import SyncWatch
from harness.runtime.xla.spawn import WorkerProcess, spawn_workers


def run_function(ranks: Ranks, file: Path, name: str) -> None:
    spawn_workers(_FunctionProcess(ranks, str(file), name))


def run_program(ranks: Ranks, file: Path) -> None:
    """Run the file as `__main__`, with its call of `xmp.spawn` leading to ours."""
    calls = 0

    def supervised(
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        nprocs: int | None = None,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> None:
        nonlocal calls
        calls += 1
        devices = ranks.job.placement.devices
        if nprocs == 1 and devices > 1 and not _is_spmd(ranks):
            raise ConfigError(
                f"{file} asks for nprocs=1, but the job has {devices} devices. "
                "Add runtime.devices=1, or runtime.mode=spmd for an SPMD script."
            )
        spawn_workers(_ScriptProcess(ranks, fn, args), start_method, in_this_process=nprocs == 1)

    xmp.spawn = supervised
    try:
        runpy.run_path(str(file), run_name="__main__")
    except SystemExit as exit_:
        if exit_.code:
            raise
    if not calls:
        raise WorkerError(
            f"{file} ended without calling xmp.spawn or torch_xla.launch. "
            f"Name a function for each rank to call: recipe.entry={file}:_mp_fn"
        )


def _is_spmd(ranks: Ranks) -> bool:
    return ranks.job.config.runtime.mode == "spmd"


class _ScriptProcess(WorkerProcess):
    """`extra` is the function, and its arguments after the index."""

    def prepare(self) -> None:
        super().prepare()
        self._syncs = SyncWatch()
        if isinstance(self.lockstep, CpuLockstep):
            isolate_collectives(self.lockstep)
        self._function, self._arguments = self._load()
        if xr.is_spmd() and not _is_spmd(self.ranks):
            raise ConfigError("The script switches on SPMD. Add runtime.mode=spmd.")

    def _load(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        function, arguments = self.extra
        return function, arguments

    def main(self, worker: Worker) -> bool:
        with self._syncs.watching(worker):
            try:
                self._function(xr.global_ordinal(), *self._arguments)
            except SystemExit as exit_:
                if exit_.code:
                    raise
                return True
        return False


class _FunctionProcess(_ScriptProcess):
    """`extra` is the file and the function's name."""

    def _load(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        file, name = self.extra
        # A script with no `__main__` guard would spawn again from here.
        xmp.spawn = lambda *arguments, **options: None
        # As under stock spawn: once a process, as `__mp_main__`, before the runtime starts.
        multiprocessing.spawn.import_main_path(file)
        function = getattr(sys.modules["__main__"], name, None)
        if not callable(function):
            raise InputError(f"{file} has no function {name} once it is imported.")
        return function, ()
