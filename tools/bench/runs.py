"""What the benchmarks share."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

BENCH = Path(__file__).resolve().parent
HARNESS = [sys.executable, "-m", "harness"]


def harness_metrics(*arguments: str) -> dict:
    with tempfile.TemporaryDirectory() as output:
        command = [*HARNESS, f"output={output}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return json.loads(Path(output, "result.json").read_text())["metrics"]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
