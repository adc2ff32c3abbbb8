"""Criteo text parsing: rows per second and peak memory, at two sizes of file.

    .venv/bin/python tools/bench/criteo_parse.py [--rows 1000000 10000000]

The text is generated with the field widths and share of empty fields of the Kaggle set. Each size
is parsed in a fresh process, from the import of pyarrow to the cache file being on disk.
10 M rows need 4 GB in the temporary folder.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from recipes.dlrm import criteo

# facebookresearch/dlrm's preprocessing. It is a recorded time, so a plain loop is timed here too.
REFERENCE_ROWS_PER_S = 5_900
DISTINCT_ROWS = 20_000


def generate_lines() -> list[str]:
    draw = random.Random(0)

    def count() -> str:
        return "" if draw.random() < 0.21 else str(int(draw.lognormvariate(2, 2)))

    def category() -> str:
        return "" if draw.random() < 0.11 else f"{draw.getrandbits(32):08x}"

    def line() -> str:
        fields = [str(int(draw.random() < 0.25)), *(count() for _ in range(13))]
        return "\t".join(fields + [category() for _ in range(26)]) + "\n"

    return [line() for _ in range(DISTINCT_ROWS)]


def plain_python_rate(lines: list[str]) -> float:
    started = time.perf_counter()
    rows = np.empty((len(lines), 40), np.int64)
    for number, line in enumerate(lines):
        fields = line.rstrip("\n").split("\t")
        rows[number, :14] = [int(field or "0") for field in fields[:14]]
        rows[number, 14:] = [int(field or "0", 16) for field in fields[14:]]
    return len(lines) / (time.perf_counter() - started)


def parse_file(path: Path) -> tuple[float, float]:
    """Rows per second, and this process's peak memory in MB."""
    os.environ["XDG_CACHE_HOME"] = str(path.parent)
    started = time.perf_counter()
    cache_files = criteo.parse([path], say=lambda text: None)
    seconds = time.perf_counter() - started
    # Not ru_maxrss, which starts from the parent's peak.
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return len(criteo.ParsedClicks(cache_files)) / seconds, int(peak_kib) * 1024 / 1e6


def measure(lines: list[str], rows: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clicks.tsv"
        with path.open("w") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), rows))
            file.flush()
            os.fsync(file.fileno())
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(parse_file, path).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[1_000_000, 10_000_000])
    small, large = parser.parse_args().rows
    lines = generate_lines()
    plain = plain_python_rate(lines)
    measured = {rows: measure(lines, rows) for rows in (small, large)}

    print("| Work | Ours | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    for rows, (rate, _) in measured.items():
        for name, baseline, target in (
            ("the reference, recorded", REFERENCE_ROWS_PER_S, "50 or more"),
            ("a plain Python loop", plain, "none"),
        ):
            print(
                f"| parse {rows:,} rows | {rate:,.0f} rows/s | {baseline:,.0f} rows/s ({name}) "
                f"| {rate / baseline:.1f} | {target} |"
            )
    small_peak, large_peak = measured[small][1], measured[large][1]
    print(
        f"| peak memory, {large:,} rows | {large_peak:.0f} MB | {small_peak:.0f} MB "
        f"({small:,} rows) | {large_peak / small_peak:.2f} | the same |"
    )


if __name__ == "__main__":
    main()
