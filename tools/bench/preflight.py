"""The static `doctor` against importing torch_xla, and the time to report a dead XRT endpoint.

    .venv/bin/python tools/bench/preflight.py [--repeats 5]

Each figure is the median wall time of a fresh process, after one run that warms the file cache.
The commands take turns, so that a change in load reaches all of them.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time

# The default of XRT_MESH_CONNECT_WAIT. It is XRT's setting, and is not measured here.
XRT_WAIT_S = 300


def seconds(command: list[str], variables: dict[str, str], code: int, words: str) -> float:
    env = {name: value for name, value in os.environ.items() if name != "PJRT_DEVICE"}
    start = time.perf_counter()
    done = subprocess.run(command, env=env | variables, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if done.returncode != code or words not in done.stdout:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with (
        tempfile.TemporaryDirectory() as output,
        # With its one place taken, this queue drops packets as a firewall does.
        socket.create_server(("127.0.0.1", 0), backlog=0) as silent,
        socket.create_connection(silent.getsockname()),
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        doctor = [
            sys.executable,
            "-m",
            "harness",
            "doctor",
            "preflight.probe=false",
            f"output={output}",
        ]

        def xrt(server: socket.socket) -> dict[str, str]:
            return {"XRT_TPU_CONFIG": f"tpu_worker;0;127.0.0.1:{server.getsockname()[1]}"}

        jobs = [
            ([sys.executable, "-c", "import torch_xla"], {"PJRT_DEVICE": "CPU"}, 0, ""),
            (doctor, {}, 0, "passed"),
            (doctor, xrt(closed), 3, "refused"),
            (doctor, xrt(silent), 3, "timed out"),
        ]
        rounds = [[seconds(*job) for job in jobs] for _ in range(repeats + 1)][1:]
    imported, static, refused, dropped = map(statistics.median, zip(*rounds, strict=True))

    print("| Work | Ours | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    print(
        f"| static `doctor` | {static:.2f} s | `import torch_xla`, {imported:.2f} s "
        f"| {static / imported:.2f} | at most 0.5, aiming at 0.25 |"
    )
    for work, ours in (("refuses", refused), ("drops packets", dropped)):
        print(
            f"| report an endpoint that {work} | {ours:.2f} s | XRT's wait, {XRT_WAIT_S} s "
            f"| {ours / XRT_WAIT_S:.3f} | within 5 s |"
        )


if __name__ == "__main__":
    main()
