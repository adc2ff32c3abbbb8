"""The HTML report: one file, with its charts drawn as inline SVG."""

from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.qualify.measured import CaseFigures
from harness.qualify.noise import GATES
from harness.qualify.reports.report import Report


@dataclass(frozen=True)
class Chart:
    title: str
    low: float
    high: float
    # By side, each value as a share of the way from `low` to `high`.
    series: dict[str, list[float]]


def page(report: Report) -> str:
    curves, spreads = [], []
    for name, ours in report.candidate.cases.items():
        theirs = report.baseline.cases.get(name) if report.baseline else None
        sides: dict[str, CaseFigures] = {"baseline": theirs} if theirs else {}
        sides["candidate"] = ours
        if len(ours.losses) > 1:
            curves.append(_chart(name, {side: case.losses for side, case in sides.items()}))
        for metric in (metric for metric in GATES if metric in ours.samples):
            samples = {side: case.samples.get(metric, []) for side, case in sides.items()}
            if sum(map(len, samples.values())) > 1:
                spreads.append(_chart(f"{name}.{metric}", samples))
    templates = Environment(
        loader=PackageLoader("harness.qualify", "reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = templates.get_template("page.html")
    return template.render(report=report, curves=curves, spreads=spreads)


def _chart(title: str, series: dict[str, list[float]]) -> Chart:
    everything = [value for values in series.values() for value in values]
    low, high = min(everything), max(everything)
    shares = {
        side: [(value - low) / (high - low) if high > low else 0.5 for value in values]
        for side, values in series.items()
    }
    return Chart(title, low, high, shares)
