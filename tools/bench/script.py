"""What putting the harness in front of a script costs: in each step, and before the first.

.venv/bin/python tools/bench/script.py
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from statistics import median

from runs import BENCH, HARNESS, harness_metrics, header, row

SCRIPT = str(BENCH / "baselines" / "small_script.py")
KEYS = ["recipe=script", f"recipe.entry={SCRIPT}", "--"]
# A step is all tracing at the first width, and mostly arithmetic at the second.
WIDTHS = 64, 768


def first_step_s(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began, variables = time.time(), os.environ | {"PJRT_DEVICE": "CPU"}
        command = [*command, "first", str(WIDTHS[0])]
        text = subprocess.check_output(command, cwd=folder, env=variables, text=True)
    return float(re.findall(r"first step at (\S+)", text)[0]) - began


def main() -> None:
    commands = [*HARNESS, *KEYS], [sys.executable, SCRIPT]
    pairs = [list(map(first_step_s, commands)) for _ in range(3)]
    ours, plain = map(median, zip(*pairs, strict=True))
    header("Work", "Under the harness", "Plain Python", "Cost", "Target")
    row("To the first step", f"{ours:.1f} s", f"{plain:.1f} s", f"{ours - plain:.1f} s", "2 s")
    for width in WIDTHS:
        metrics = harness_metrics(*KEYS, "steps", str(width))
        times = (f"{metrics[name]:.2f} ms" for name in ("watched_ms", "plain_ms"))
        row(f"A step at width {width}", *times, f"{metrics['ratio'] - 1:.1%}", "2%")


if __name__ == "__main__":
    main()
