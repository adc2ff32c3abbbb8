"""The project's one `xmp.spawn` call."""

import os
import threading
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch_xla
import torch_xla.backends
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

from harness.paths import cache_folder
from harness.runtime.ranks import Ranks, fail
from harness.runtime.worker import Worker
from harness.runtime.xla.lockstep import CpuLockstep, Turns
from harness.runtime.xla.replicas import XlaRuntime
from harness.runtime.xla.spmd import SpmdRuntime

# A script's own calls are redirected, so the real function is kept here.
_xmp_spawn = xmp.spawn


def spawn(ranks: Ranks) -> None:
    recipe, placement = ranks.job.config.recipe, ranks.job.placement
    if placement.device == "cpu":
        os.environ["CPU_NUM_DEVICES"] = str(placement.devices)
    if not ranks.job.config.runtime.compile_cache:
        os.environ.pop("XLA_PERSISTENT_CACHE_PATH", None)
    if recipe and recipe.launch and not ranks.job.probe:
        resolve_name(recipe.launch)(ranks)
    else:
        spawn_workers(WorkerProcess(ranks))


def spawn_workers(
    process: "WorkerProcess", start_method: str = "fork", in_this_process: bool = False
) -> None:
    job = process.ranks.job
    spmd = job.config.runtime.mode == "spmd"
    in_this_process |= spmd or (job.placement.device == "tpu" and job.placement.devices == 1)
    if in_this_process:
        process.prepare()
    else:
        process.ranks.report_deaths()
    if spmd:
        xr.use_spmd()
        # Start the runtime now, or nprocs=1 would narrow a TPU host to one chip.
        xr.global_runtime_device_count()
    _xmp_spawn(process, nprocs=1 if in_this_process else None, start_method=start_method)


class WorkerProcess:
    """The function that `xmp.spawn` calls on each rank, with what a process's ranks share."""

    def __init__(self, ranks: Ranks, *extra: Any) -> None:
        self.ranks = ranks
        self.extra = extra

    def __reduce__(self) -> tuple[Callable[..., "WorkerProcess"], tuple[Any, ...]]:
        # Unpickling is the one moment in a pool worker's main thread before its runtime starts.
        return _arrive, (type(self), self.ranks.order, self.extra)

    def prepare(self) -> None:
        self.ranks.prepare_process()
        config, placement = self.ranks.job.config, self.ranks.job.placement
        threads = placement.local_devices if config.runtime.mode == "replicas" else 1
        on_cpu = placement.device == "cpu"
        self.turns = CpuLockstep(threads) if on_cpu and threads > 1 else Turns()
        self._starting = threading.Lock()
        if config.runtime.precision == "highest":
            torch_xla.backends.set_mat_mul_precision("highest")

    def __call__(self, index: int) -> None:
        spmd = self.ranks.job.config.runtime.mode == "spmd"
        rank, local_rank = (xr.process_index(), 0) if spmd else (index, xr.local_ordinal())
        self.ranks.run_rank(rank, local_rank, lambda: self._connect(rank, local_rank), self.main)
        self.turns.leave()

    def main(self, worker: Worker) -> None:
        self.ranks.main(worker)

    def _connect(self, rank: int, local_rank: int) -> XlaRuntime:
        def warn(text: str) -> None:
            if local_rank == 0:
                self.ranks.reporter(rank).note(text, warning=True)

        self.turns.join()
        job = self.ranks.job
        # Executables for the CPU cannot be read back from the cache. A script sets up its own.
        is_ours = job.config.recipe and not job.config.recipe.launch and not job.probe
        if job.placement.device == "tpu" and job.config.runtime.compile_cache and is_ours:
            self._use_compile_cache()
        kind = SpmdRuntime if job.config.runtime.mode == "spmd" else XlaRuntime
        return kind(job.config.runtime.execution, self.turns, warn)

    def _use_compile_cache(self) -> None:
        """A folder for each process, since writes to it are not atomic."""
        with self._starting:
            if "XLA_PERSISTENT_CACHE_PATH" not in os.environ:
                process = os.environ.get("PJRT_LOCAL_PROCESS_RANK", "0")
                folder = cache_folder() / "compiled" / torch_xla.__version__ / process
                xr.initialize_cache(str(folder))


def _arrive(kind: type[WorkerProcess], order: dict[str, Any], extra: tuple[Any, ...]) -> Any:
    process = kind(Ranks(order), *extra)
    try:
        process.prepare()
    except BaseException as error:
        fail(process.ranks.reporter(), error)
    return process
