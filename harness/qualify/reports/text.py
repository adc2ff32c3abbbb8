"""The verdict as text: for the terminal, and as Markdown for a pull request."""

import re

from harness.console import say
from harness.qualify.reports.report import Report
from harness.qualify.verdicts import PASSES, Row

_MARKUP = re.compile(r"[\\`*\[\]<>|~&$!]|(?<![^\W_])_|_(?![^\W_])")
# A forge would turn these into mentions and links.
_REFERENCE = re.compile(r"[@#]|:(?=//)|(?<=www)\.")
_LONGEST_CELL = 300


def show(report: Report) -> None:
    width = max((len(row.name) for row in report.notable), default=0)
    say("")
    for row in report.notable:
        style = "bold red" if row.failed else "" if row.verdict in PASSES else "yellow"
        say(f"{row.verdict:<15}{row.name:<{width}}  {_first_line(row)}", style)
    say(f"\n{report.subject}. {report.version_diff}".rstrip())
    say(f"Verdict: {report.verdict} ({report.tally}).", "bold")


def markdown(report: Report) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", report.command)), default=0))
    lines = [
        f"### Verdict: {report.verdict}",
        "",
        _escaped(f"{report.subject}: {report.tally}. {report.version_diff}".rstrip()),
        "",
        "| Check | Verdict | Detail |",
        "|---|---|---|",
    ]
    for row in report.notable:
        verdict = f"**{row.verdict}**" if row.failed else row.verdict
        lines.append(f"| {_escaped(row.name)} | {verdict} | {_escaped(_first_line(row))} |")
    return "\n".join([*lines, "", fence, report.command, fence, ""])


def _first_line(row: Row) -> str:
    line = row.detail.partition("\n")[0]
    return line if len(line) <= _LONGEST_CELL else f"{line[:_LONGEST_CELL]}..."


def _escaped(text: str) -> str:
    plain = _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return _REFERENCE.sub("\\g<0>\N{ZERO WIDTH SPACE}", plain)
