"""How ranks that are threads of one process keep in step: CPU devices, and a TPU v2 or v3 chip."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from harness.runtime.protocol import PeerLost


class Lockstep:
    """torch_xla's counters, flags and waits for devices are the whole process's.

    So a rank may use them only while the others have launched the same work, and launch no more.
    """

    def __init__(self, ranks: int = 1) -> None:
        self.ranks = ranks
        self._lock = threading.RLock()
        # Not a `Barrier`: aborting one also fails the threads that it has just let through.
        self._changed = threading.Condition()
        self._arrivals: list[Any] = []
        self._one_left = False

    def join(self) -> None:
        """Called once by each rank's thread."""

    def leave(self) -> None:
        """Called by a rank that has returned."""
        with self._changed:
            self._one_left = True
            self._changed.notify_all()

    def meet(self, value: Any = None) -> list[Any]:
        """Wait for the process's other ranks, and return the values that all have brought."""
        with self._changed:
            arrivals = self._arrivals
            arrivals.append(value)
            if len(arrivals) == self.ranks:
                self._arrivals = []
                self._changed.notify_all()
            self._changed.wait_for(lambda: len(arrivals) == self.ranks or self._one_left)
            if len(arrivals) < self.ranks:
                raise PeerLost("another rank has returned")
        return arrivals

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For whatever may compile."""
        self.meet()
        with self._lock:
            yield
        self.meet()


class CpuLockstep(Lockstep):
    """What collectives between CPU devices need besides.

    They match only between runs of the very same executable, which taking turns sees to, and abort
    the process if a rank is 15 s late, which meeting before each launch prevents.
    """

    def __init__(self, devices: int) -> None:
        super().__init__(devices)
        # A collective blocks a pool thread until all devices have come, so the pool must be
        # larger than their number, and a launch must not wait in a queue behind one.
        os.environ["PJRT_CPU_ASYNC_CLIENT"] = "0"
        asked = int(os.environ.get("XLA_THREAD_POOL_SIZE") or 0)
        os.environ["XLA_THREAD_POOL_SIZE"] = str(max(asked, 2 * devices))

    def join(self) -> None:
        # For scripts too, since ranks whose graphs differ abort. See `XlaRuntime._lazily`.
        torch.autograd.set_multithreading_enabled(False)
