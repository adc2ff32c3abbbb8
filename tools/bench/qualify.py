"""The time of the smoke suite, and false alarms and costs when nothing has changed.

.venv/bin/python tools/bench/qualify.py [smoke] [alarms] [costs]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from runs import HARNESS, header, row

UNCHANGED = ("suite=release", "only=dlrm_lazy", "repeats=3", "preflight.probe=false")
RUNS = 10


def qualify(output: Path, *keys: str) -> dict:
    subprocess.run([*HARNESS, "qualify", *keys, f"output={output}"], stdout=sys.stderr)
    return json.loads((output / "result.json").read_text())["qualify"]


def smoke(folder: Path) -> None:
    began = time.monotonic()
    verdict = qualify(folder / "smoke", "suite=smoke", "runtime.devices=2")["verdict"]
    header("Work", "Verdict", "Time", "Target")
    row("`suite=smoke` on 2 devices", verdict, f"{time.monotonic() - began:.0f} s", "75 s")


def alarms(folder: Path) -> None:
    qualify(folder / "baseline", *UNCHANGED)
    runs = [qualify(folder / "run", *UNCHANGED, f"baseline={folder}/baseline") for _ in range(RUNS)]
    noisy = Counter(r["verdict"] for run in runs for r in run["verdicts"] if "change" in r)
    raised = sum(run["verdict"] not in ("passed", "inconclusive") for run in runs)
    header("Runs against one baseline", "False alarms", "Verdicts on noisy metrics")
    row(RUNS, raised, ", ".join(f"{count} {verdict}" for verdict, count in noisy.most_common()))


def costs(folder: Path) -> None:
    header("Recipe", "Runs", "Distinct costs", "Target")
    for recipe in (["dlrm", "train.steps=4"], ["gptj_smoke"]):
        keys = ["runtime.devices=2", "runtime.costs=true", "preflight.probe=false"]
        command = [*HARNESS, f"recipe={recipe[0]}", *recipe[1:], *keys, f"output={folder}"]
        found = set()
        for _ in range(RUNS):
            subprocess.run(command, stdout=sys.stderr, check=True)
            found.add(str(json.loads((folder / "result.json").read_text())["costs"]))
        row(recipe[0], RUNS, len(found), 1)


if __name__ == "__main__":
    parts = {"smoke": smoke, "alarms": alarms, "costs": costs}
    with tempfile.TemporaryDirectory() as name:
        for part in sys.argv[1:] or parts:
            parts[part](Path(name))
