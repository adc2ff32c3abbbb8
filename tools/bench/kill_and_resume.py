"""Kill a DLRM run at random moments, and resume each time on other devices.

    .venv/bin/python tools/bench/kill_and_resume.py [KILLS]

The ten steps after each resume are compared with those of an unbroken run.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import HARNESS, harness_metrics, header, row

JOB = ["recipe=dlrm", "train.optimizer=sgd", "train.lr=0.1", "preflight.probe=false"]
JOB += ["runtime.precision=highest", "recipe.data.held_out=0"]
LAYOUTS = [
    ["runtime.devices=2"],
    ["runtime.devices=4", "runtime.mode=spmd"],
    ["runtime.devices=1"],
    ["runtime.devices=2", "runtime.backend=eager"],
]
LONGEST_RUN_S = 1.0
MOST_STEPS = 300


def kill_one(output: Path, layout: list[str], after_s: float) -> tuple[int, bool]:
    """The newest step that was saved, and whether the kill came during a save."""
    saving = ["train.checkpoint_every=5", f"train.steps={MOST_STEPS}", f"output={output}"]
    with subprocess.Popen([*HARNESS, *JOB, *layout, *saving], stdout=subprocess.DEVNULL) as run:
        while run.poll() is None and not list(output.glob("checkpoints/*")):
            time.sleep(0.01)
        time.sleep(after_s)
        run.kill()
    time.sleep(0.5)
    newest = max(output.glob("checkpoints/*"))
    return int(newest.name.removeprefix("step-")), (output / "checkpoints.partial").exists()


def main(kills: int = 20) -> None:
    unbroken = harness_metrics(*JOB, f"train.steps={MOST_STEPS + 10}")["losses"]
    moments, worst, during_save = random.Random(0), 0.0, 0
    for kill in range(kills):
        first, second = (LAYOUTS[(kill + i) % len(LAYOUTS)] for i in (0, 1))
        with tempfile.TemporaryDirectory() as output:
            step, saving = kill_one(Path(output), first, moments.uniform(0, LONGEST_RUN_S))
            resumed = harness_metrics(
                *JOB, *second, f"train.resume={output}", f"train.steps={step + 10}"
            )
        pairs = zip(resumed["losses"], unbroken[step : step + 10], strict=True)
        worst = max(worst, *(abs(a - b) for a, b in pairs))
        during_save += saving
    header("Kills", "During a save", "Largest difference in loss", "Target")
    row(kills, during_save, f"{worst:.1e}", "1e-4")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
