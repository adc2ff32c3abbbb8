"""DLRM: step time against eager PyTorch, cost against table size, memory, and time to first step.

    .venv/bin/python tools/bench/dlrm.py [speed] [size] [start] [--repeats 3]

The two sides of a comparison take turns in fresh processes, and the medians are compared.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from runs import BENCH, HARNESS, harness_metrics, header, row

from harness.config.compose import compose
from harness.config.job import JobConfig

PLAIN = [sys.executable, str(BENCH / "baselines" / "plain_dlrm.py")]
KAGGLE = ["recipe=dlrm_kaggle", "preflight.probe=false", "recipe.data.held_out=0"]
LAYOUTS = {
    "replicas": ["runtime.mode=replicas"],
    "spmd": ["runtime.mode=spmd"],
    "replicas, lazy": ["runtime.execution=lazy"],
    "spmd, lazy": ["runtime.mode=spmd", "runtime.execution=lazy"],
}


def speed(repeats: int) -> None:
    header("Work", "Ours", "Eager PyTorch", "Times as fast", "Target")
    for batch, steps, target in ((128, 600, 1.5), (2048, 60, 1)):
        ours, theirs = [], []
        for _ in range(repeats):
            sizes = [f"train.batch_size={batch}", f"recipe.data.rows={batch * steps}"]
            ours.append(harness_metrics(*KAGGLE, *sizes)["step_ms"])
            theirs.append(float(subprocess.check_output([*PLAIN, "eager", str(batch), str(steps)])))
        a, b = median(ours), median(theirs)
        row(f"step, batch {batch}", f"{a:.2f} ms", f"{b:.2f} ms", f"{b / a:.2f}", target)


def size(repeats: int) -> None:
    """One run of each, on 2 devices. Memory may be 1.5 times the tables and state, plus 1 GB."""
    rows = compose("config", JobConfig, KAGGLE).recipe.model.table_rows
    tenth = f"recipe.model.tables={[-(-count // 10) for count in rows]}"
    header("Optimiser", "Layout", "Full", "A tenth", "Ratio (at most 1.3)", "Peak", "Allowed")
    for optimizer, floats in (("sgd", 16), ("adagrad", 32), ("rowwise_adagrad", 17)):
        for name, layout in LAYOUTS.items():
            job = [*KAGGLE, *layout, "runtime.devices=2", f"train.optimizer={optimizer}"]
            job += ["train.lr=0.01", "train.steps=150" if "lazy" in name else "train.steps=300"]
            full, small = harness_metrics(*job), harness_metrics(*job, tenth)
            a, b = full["step_ms"], small["step_ms"]
            peak, allowed = full["peak_rss_mb"] / 1e3, 1.5 * sum(rows) * floats * 4 / 1e9 + 1
            times = f"{a:.1f} ms", f"{b:.1f} ms", f"{a / b:.2f}"
            row(optimizer, name, *times, f"{peak:.2f} GB", f"{allowed:.2f} GB")


def to_first_step(command: list[str]) -> float:
    began = time.perf_counter()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env={**os.environ, "PJRT_DEVICE": "CPU"}, **streams) as run:
        next(line for line in run.stdout if line.startswith("step 1/"))
        elapsed = time.perf_counter() - began
        run.communicate()
    return elapsed


def start(repeats: int) -> None:
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as output:
        for _ in range(repeats):
            ours.append(
                to_first_step([*HARNESS, "recipe=dlrm", "train.steps=1", f"output={output}"])
            )
            theirs.append(to_first_step([*PLAIN, "xla"]))
    a, b = median(ours), median(theirs)
    header("Work", "Ours", "Stock xmp.spawn", "Times as fast", "Target")
    row("command to first step", f"{a:.1f} s", f"{b:.1f} s", f"{b / a:.2f}", 1)


if __name__ == "__main__":
    parts = {"speed": speed, "size": size, "start": start}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.repeats)
