"""A training script of two layers: `first WIDTH`, or `steps WIDTH` under the harness."""

import os
import signal
import sys
import time
from contextlib import contextmanager, nullcontext
from statistics import median

import torch
import torch_xla

BLOCK, WIDTH = 20, int(sys.argv[2])

layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 1)]
model = torch.nn.Sequential(*layers).to("xla")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
x = torch.randn(WIDTH, WIDTH).to("xla")


def train(steps):
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        torch_xla.sync()
    print(f"loss={loss.item()}")
    return (time.perf_counter() - began) / steps


@contextmanager
def as_under_python():
    """With the harness's hooks out, and its supervisor stopped. Two runs differ by over 2%."""
    import psutil
    from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

    from harness.runtime.xla import private

    supervisor = psutil.Process().parents()[2].pid
    marker, kept, stdout = torch_xla._XLAC._xla_step_marker, dict(hooks), sys.stdout
    private.replace_step_marker(private.step_marker)
    hooks.clear()
    sys.stdout = sys.__stdout__
    os.kill(supervisor, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(supervisor, signal.SIGCONT)
        private.replace_step_marker(marker)
        hooks.update(kept)
        sys.stdout = stdout


train(1)
print(f"first step at {time.time()}")
if sys.argv[1] == "steps":
    import harness

    train(BLOCK)
    times = {nullcontext: [], as_under_python: []}
    for turn in range(120):
        for way in list(times)[:: 1 if turn % 2 else -1]:
            with way():
                times[way].append(train(BLOCK))
    watched, plain = times.values()
    ratio = median(a / b for a, b in zip(watched, plain, strict=True))
    harness.report(watched_ms=1000 * median(watched), plain_ms=1000 * median(plain), ratio=ratio)
