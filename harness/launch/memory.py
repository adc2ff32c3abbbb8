"""The memory of this host's processes: its peak, and whether it ran out."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from harness.runtime.process_tree import descendants

_SAMPLE_S = 0.1
_RELIST_S = 2.0
_GROWTH = 1.01
# Walking page tables takes a core from workers that are starting, so a walk is followed by a rest.
_REST_PER_WALK, _LONGEST_REST_S = 9, 0.5


class MemoryWatch:
    def __init__(self) -> None:
        self.peak = 0
        self._resident_when_measured = 0
        self._sampled = self._listed = 0.0
        self._processes: list[psutil.Process] = []
        self._oom_kills = deque([_count_oom_kills()], maxlen=3)

    def relist(self) -> None:
        self._listed = time.monotonic()
        self._processes = [psutil.Process(), *descendants(os.getpid())]
        self._oom_kills.append(_count_oom_kills())

    def sample(self) -> None:
        now = time.monotonic()
        if now - self._sampled < _SAMPLE_S:
            return
        self._sampled = now
        if now - self._listed > _RELIST_S:
            self.relist()
        # PSS counts shared pages once, but walks the page tables. RSS says when that is worth it.
        resident = self._total("memory_info", "rss")
        if resident > self._resident_when_measured * _GROWTH:
            self._resident_when_measured = resident
            self.peak = max(self.peak, self._total("memory_full_info", "pss"))
            walked = time.monotonic()
            self._sampled = (
                walked + min(_REST_PER_WALK * (walked - now), _LONGEST_REST_S) - _SAMPLE_S
            )

    def metrics(self) -> dict[str, float]:
        return {"peak_rss_mb": self.peak / 1e6} if self.peak else {}

    def ran_out(self) -> bool:
        """Whether the kernel killed for want of memory in the last few seconds."""
        return _count_oom_kills() > self._oom_kills[0]

    def _total(self, method: str, field: str) -> int:
        total = 0
        for process in self._processes:
            with suppress(psutil.Error):
                total += getattr(getattr(process, method)(), field)
        return total


def _count_oom_kills(vmstat: Path = Path("/proc/vmstat")) -> int:
    """Kills by a cgroup's limit count here too. Sandboxed kernels have no such file."""
    with suppress(OSError):
        return int(dict(map(str.split, vmstat.read_text().splitlines())).get("oom_kill", 0))
    return 0
