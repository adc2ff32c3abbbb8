"""How the threads of one process take turns at the runtime."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from harness.runtime.protocol import PeerLost


class Turns:
    """Tracing for replay sets process-wide flags, and TPU v2 and v3 have two ranks a process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def join(self) -> None:
        """Called once by each rank's thread."""

    def leave(self) -> None:
        """Called by a rank that has returned."""

    def meet(self) -> None:
        """Called before a graph that may hold a collective is run."""

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For whatever may compile."""
        self.meet()
        with self._lock:
            yield
        self.meet()


class CpuLockstep(Turns):
    """What collectives between CPU devices need. None of it applies to a TPU.

    XLA's CPU collectives match only between runs of the very same executable, which the lock
    sees to, and abort the process if a rank is 15 s late, which the barrier prevents.
    """

    def __init__(self, devices: int) -> None:
        super().__init__()
        self._devices = devices
        # Not a `Barrier`: aborting one also fails the threads that it has just let through.
        self._changed = threading.Condition()
        self._arrivals = 0
        self._one_left = False
        # A collective blocks a pool thread until all devices have come, so the pool must be
        # larger than their number, and a launch must not wait in a queue behind one.
        os.environ["PJRT_CPU_ASYNC_CLIENT"] = "0"
        asked = int(os.environ.get("XLA_THREAD_POOL_SIZE") or 0)
        os.environ["XLA_THREAD_POOL_SIZE"] = str(max(asked, 2 * devices))

    def join(self) -> None:
        # For scripts too, since ranks whose graphs differ abort. See `XlaRuntime._build`.
        torch.autograd.set_multithreading_enabled(False)

    def leave(self) -> None:
        with self._changed:
            self._one_left = True
            self._changed.notify_all()

    def meet(self) -> None:
        with self._changed:
            self._arrivals += 1
            everyone = -(-self._arrivals // self._devices) * self._devices
            if self._arrivals == everyone:
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._arrivals >= everyone or self._one_left)
            if self._arrivals < everyone:
                raise PeerLost("another rank has returned")
