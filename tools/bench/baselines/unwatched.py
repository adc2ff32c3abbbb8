"""DLRM with its supervision switched off in every other block of steps."""

import os
import signal
import time
from statistics import median

from recipes.dlrm.spec import DlrmSpec

BLOCK = 20


class Spec(DlrmSpec):
    main = "unwatched:main"

    def prepare(self, config, say):
        return super().prepare(config, say) | {"supervisor": os.getpid()}


def main(worker):
    from harness.training.loop import train
    from recipes.dlrm.recipe import Dlrm

    reporter, supervisor = worker.reporter, worker.job.prepared["supervisor"]
    send, stamps = reporter.send, []

    def watch(on):
        reporter.send = send if on else lambda *arguments, **fields: None
        os.kill(supervisor, signal.SIGCONT if on else signal.SIGSTOP)

    class Alternating(Dlrm):
        def batches(self, start):
            for number, batch in enumerate(super().batches(start)):
                if number % BLOCK == 0:
                    watch(on=len(stamps) % 2 == 0)
                    stamps.append(time.perf_counter())
                yield batch

    try:
        train(Alternating(worker))
    finally:
        watch(on=True)
    blocks = [1000 * (stamps[i + 1] - stamps[i]) / BLOCK for i in range(2, len(stamps) - 1)]
    on, off = blocks[::2], blocks[1::2]
    ratio = median(a / b for a, b in zip(on, off, strict=False))
    reporter.metrics({"watched_ms": median(on), "unwatched_ms": median(off), "ratio": ratio})
