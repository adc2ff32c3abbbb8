"""An xmp.spawn script in which rank 1 fails before a collective: `FAULT STAMP_FILE`."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp

FAULTS = {
    "raises": lambda: 1 / 0,
    "exits": lambda: sys.exit(0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfaults": lambda: ctypes.string_at(0),
    "hangs": lambda: time.sleep(600),
}


def _mp_fn(index):
    fault, stamp = sys.argv[1:]
    x = torch.ones(4, device=torch_xla.device())
    for _ in range(5):
        x = x + 1
        torch_xla.sync()
    if index == 1:
        Path(stamp).write_text(str(time.time()))
        FAULTS[fault]()
    x = xm.all_reduce(xm.REDUCE_SUM, x)
    torch_xla.sync(wait=True)
    print(x.cpu())


if __name__ == "__main__":
    xmp.spawn(_mp_fn)
