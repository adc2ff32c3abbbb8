"""A script's syncs, as the heartbeat and the step count of the rank that makes them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from harness.events import Counted
from harness.runtime.worker import Worker
from harness.runtime.xla import counters, private

_WARMUP_SYNCS = 2
_MOST_WARNINGS = 5
_LOOK_EVERY_S = 0.2


class SyncWatch:
    def __init__(self) -> None:
        self._ranks: dict[int, _RankSyncs] = {}
        private.replace_step_marker(self._sync)
        threading.Thread(target=self._follow_compiles, daemon=True).start()

    @contextmanager
    def watching(self, worker: Worker) -> Iterator[None]:
        rank = self._ranks[threading.get_ident()] = _RankSyncs(worker)
        yield
        # Another rank of this process may be in a collective that waits for other processes.
        xm.wait_device_ops([] if xr.is_spmd() else xm.xla_real_devices([torch_xla.device()]))
        del self._ranks[threading.get_ident()]
        rank.report()

    def _sync(self, *arguments: Any, **options: Any) -> None:
        private.step_marker(*arguments, **options)
        if rank := self._ranks.get(threading.get_ident()):
            rank.synced()

    def _follow_compiles(self) -> None:
        """A compile has a longer deadline, and any line of a script may start one."""
        graphs = 0
        while True:
            time.sleep(_LOOK_EVERY_S)
            before, graphs = graphs, counters.graphs()
            compiling = counters.compiles_begun() > counters.compiles()
            for rank in list(self._ranks.values()):
                rank.look(compiling, graphs_ran=graphs != before)


class _RankSyncs:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._syncs = self._working_syncs = 0
        self._graphs = counters.graphs()
        self._compiles = self._warm_compiles = counters.compiles()

    def look(self, compiling: bool, graphs_ran: bool) -> None:
        reporter = self._worker.reporter
        if compiling != (reporter.phase == "compile"):
            reporter.at("compile" if compiling else "script" if self._syncs else "startup")
        elif graphs_ran and not self._syncs:
            # A script may never sync, and run its graphs by reading results.
            reporter.at(reporter.phase)

    def synced(self) -> None:
        self._syncs += 1
        self._worker.reporter.at("script", self._syncs)
        graphs, compiles = counters.graphs(), counters.compiles()
        warm = self._working_syncs >= _WARMUP_SYNCS
        # A loader syncs before the first batch, with nothing to run.
        self._working_syncs += graphs != self._graphs
        self._graphs = graphs
        if not warm:
            self._warm_compiles = compiles
        if compiles != self._compiles:
            if 0 < compiles - self._warm_compiles <= _MOST_WARNINGS:
                self._worker.say(
                    f"A compile after warm-up, by sync {self._syncs}. If this repeats, a shape or "
                    "a Python value changes between steps: PT_XLA_DEBUG_LEVEL=1 shows where.",
                    warning=True,
                )
            self._compiles = compiles
            self.report()

    def report(self) -> None:
        """The supervisor keeps the most of each, so a script may clear torch_xla's counters."""
        compiles = counters.compiles()
        values = {
            "syncs": self._syncs,
            "graphs": counters.graphs(),
            "compiles": compiles,
            "cpu_fallbacks": list(counters.fallback_calls()),
            **self._worker.device_memory(),
        }
        if self._working_syncs >= _WARMUP_SYNCS:
            values["compiles_after_warmup"] = max(0, compiles - self._warm_compiles)
        self._worker.reporter.emit(Counted(values=values))
