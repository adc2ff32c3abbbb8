"""One verdict, for a terminal, a CI system, a pull request and a browser."""

from pathlib import Path

from harness.qualify.reports.junit import junit
from harness.qualify.reports.page import page
from harness.qualify.reports.report import Report, command_line
from harness.qualify.reports.text import markdown, show
from harness.result import REPORTS

__all__ = ["Report", "command_line", "remove_reports", "show", "write_reports"]


def remove_reports(folder: Path) -> None:
    """So that those of an earlier command cannot pass for this one's."""
    for name in REPORTS:
        (folder / name).unlink(missing_ok=True)


def write_reports(report: Report, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, render in zip(REPORTS, (junit, markdown, page), strict=True):
        (folder / name).write_text(render(report), "utf-8")
