"""Prints the page of checks, from their docstrings and the table of public reports.

.venv/bin/python tools/checks_page.py > docs/checks.md
"""

import textwrap
from pathlib import Path

import yaml

from harness.preflight.catalogue import DESCRIPTIONS, GROUPS
from harness.preflight.releases import dotted, releases

REPORTS = "tests/preflight/reports.yaml"


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def checks() -> list[str]:
    blocks = []
    for group in GROUPS:
        rows = [
            [f"`{id}`", text] for id, text in DESCRIPTIONS.items() if id.startswith(f"{group}.")
        ]
        blocks += [f"## {group}", table(["Check", "What it looks at"], rows)]
    return [*blocks, "A recipe may add checks of its own under `recipe.`."]


def versions() -> list[str]:
    rows = [
        [dotted(series), " to ".join(row.python), row.libtpu, row.jax or "", row.glibc or "unknown"]
        for series, row in releases().items()
    ]
    return [
        "## The version table",
        "It is data, in `conf/versions.yaml`. torch must have the same first two numbers.",
        table(["torch_xla", "Python", "libtpu", "jax", "glibc"], rows),
    ]


def coverage() -> list[str]:
    reports = yaml.safe_load((Path(__file__).resolve().parent.parent / REPORTS).read_text())
    unseen = [report for report in reports if "unseen" in report]
    return [
        "## Public reports",
        paragraph(
            f"Of {len(reports)} public reports of set-up failures, the preflight names "
            f"**{len(reports) - len(unseen)}** with a failure or a warning before a worker starts. "
            f"`{REPORTS}` links each one, and a test imitates it on a made-up host. The causes are "
            "model-labelled from excerpts of the threads, and the checks were written with these "
            "reports at hand, so the count is no forecast for other faults. None ran on a TPU."
        ),
        f"These {len(unseen)} are not seen beforehand:",
        table(["Fault", "Why not"], [[report["fault"], report["unseen"]] for report in unseen]),
    ]


if __name__ == "__main__":
    introduction = [
        "# Checks",
        "<!-- Written by tools/checks_page.py. Edit the checks' docstrings instead. -->",
        paragraph(
            "`doctor` and `run` apply these checks; [preflight.md](preflight.md) says how to use "
            "them. A check without a subject, such as XRT's under PJRT, is left out of the report."
        ),
    ]
    print("\n\n".join([*introduction, *checks(), *versions(), *coverage()]))
