"""A script's own collectives on several CPU devices, where stock torch_xla aborts.

They match only if every rank runs the same executable at the same time. A script's graphs may
differ by rank, and run at any `.item()`. So each collective gets a graph to itself.
None of this is used on a TPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch_xla
import torch_xla.core.xla_model as xm

from harness.runtime.xla import private
from harness.runtime.xla.lockstep import CpuLockstep

# Everything else, such as optimizer_step, rendezvous and the xla process group, calls these.
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")


def isolate_collectives(lockstep: CpuLockstep) -> None:
    def flush() -> None:
        """A sync that runs none of the script's step closures."""
        device = str(torch_xla.device())
        private.step_marker(device, [], wait=False, reset_scope=False)
        private.set_collective_token(device, None)

    def isolated(collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def call(*arguments: Any, **options: Any) -> Any:
            flush()
            result = collective(*arguments, **options)
            with lockstep.turn():
                flush()
            return result

        return call

    for name in _COLLECTIVES:
        setattr(xm, name, isolated(getattr(xm, name)))
