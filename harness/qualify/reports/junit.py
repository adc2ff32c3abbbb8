"""JUnit XML: a test case for each row."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.qualify.reports.report import Report
from harness.qualify.verdicts import PASSES, UNDECIDED, Row

# The others are errors: the check could not be made.
_FAILURES = ("wrong result", "regression")


def junit(report: Report) -> str:
    tags, name = [_tag(row) for row in report.rows], report.candidate.suite
    counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        {key: str(tags.count(tag)) for key, tag in counts.items()},
        name=name,
        tests=str(len(tags)),
        time=f"{sum(row.seconds for row in report.rows):.3f}",
    )
    for row, tag in zip(report.rows, tags, strict=True):
        keys = {"classname": f"{name}.{row.case}", "name": row.check, "time": f"{row.seconds:.3f}"}
        element = SubElement(SubElement(suite, "testcase", keys), tag)
        element.text = row.detail
        if tag != "system-out":
            element.set("message", f"{row.verdict}: {row.detail}".splitlines()[0])
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def _tag(row: Row) -> str:
    if row.verdict in PASSES:
        return "system-out"
    return (
        "skipped"
        if row.verdict in UNDECIDED
        else "failure"
        if row.verdict in _FAILURES
        else "error"
    )
