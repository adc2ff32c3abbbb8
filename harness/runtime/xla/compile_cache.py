"""The persistent compile cache, for those builds of torch_xla that can read it back.

Releases 2.8 and 2.9 write executables that they cannot load, on a TPU as on the CPU. So the probe
keeps its own small program in the cache, and recipes use the cache once a probe has loaded that.
"""

import os
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch_xla
import torch_xla.runtime as xr

from harness.job import Job
from harness.paths import cache_folder
from harness.runtime.xla import counters

VARIABLE = "XLA_PERSISTENT_CACHE_PATH"


class CompileCache:
    """Made in a worker process, once torch_xla has given it its local rank."""

    def __init__(self, job: Job) -> None:
        root = Path(os.environ.pop(VARIABLE, "") or cache_folder() / "compiled")
        libtpu = next((found.version for found in metadata.distributions(name="libtpu")), "none")
        build = root / f"torch_xla-{torch_xla.__version__}-libtpu-{libtpu}"
        self._mark = build / "reads-back"
        # The precision is not in torch_xla's key, and its writes are not atomic.
        process = os.environ.get("PJRT_LOCAL_PROCESS_RANK", "0")
        folder = build / job.config.runtime.precision / process
        # A program that is loaded is not dumped.
        if not job.config.runtime.compile_cache or job.programs or job.placement.device != "tpu":
            return
        # torch_xla would fail the first compile over a folder that it cannot write.
        with suppress(OSError):
            if job.probe or self._mark.exists():
                folder.mkdir(parents=True, exist_ok=True)
                if os.access(folder, os.W_OK):
                    xr.initialize_cache(str(folder))

    def note_if_read_back(self) -> None:
        if counters.cache_hits():
            with suppress(OSError):
                self._mark.touch()
