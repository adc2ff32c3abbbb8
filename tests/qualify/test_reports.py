"""Text from logs stays text in every report, and no secret is in any."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from harness.findings import Finding
from harness.qualify.conclusion import record
from harness.qualify.stored import Side
from harness.qualify.verdicts import Row
from harness.result import REPORTS, Result
from tests.browser import browser, loaded, text_of
from tests.qualify.metrics import case, measured

HOSTILE = "<script>alert(1)</script> | *a* _b_ `c` [d](e) ![f](g) &amp; ]]> \\"
SECRET = "hf_" + "a1" * 17


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def side(step_ms, **environment):
        metrics = case(losses=[3, 2, 1.5], samples={"step_ms": step_ms}, counts={"compiles": 2})
        return measured({"dlrm": metrics}, **environment)

    rows = [
        Row(case="dlrm", check="run", verdict="passed"),
        Row(
            case="mine", check="run", verdict="crash", detail=f"{HOSTILE}\n\x1b[0m\0\udcff {SECRET}"
        ),
    ]
    findings = [Finding("mesh.hosts", "warn", HOSTILE, "why", "a fix")]
    older = side(
        [10, 10.1, 9.9], packages={"torch_xla": "2.8.1"}, revisions={"torch_xla": "abc1234"}
    )
    result = Result("qualify", tmp_path_factory.mktemp("reports"), {})
    record(result, result.output, Side(side([12, 12.1, 11.9]), rows, findings), older)
    result.close()
    return result.output


def test_no_secret_is_stored(folder):
    for name in (*REPORTS, "result.json"):
        assert SECRET not in (folder / name).read_text()


def test_junit(folder):
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["5", "1", "1"]
    assert suite.find("testcase[@classname='release.mine']/error").text.startswith(HOSTILE)
    assert "+20.0%" in suite.find("testcase[@name='step_ms']/failure").get("message")


def test_markdown(folder):
    html = MarkdownIt().enable("table").render((folder / "report.md").read_text())
    rows = [list(row) for row in ElementTree.fromstring(f"<p>{html}</p>").findall("table/tbody/tr")]
    assert (rows[-1][2].text, len(rows[-1][2])) == (HOSTILE, 0)
    assert "torch_xla 2.8.1 (abc1234) to 2.9.0 (5fab7053df)" in html


def test_the_page_in_a_browser(folder):
    with browser() as page:
        page.get((folder / "report.html").as_uri())
        assert text_of(page, "verdict") == "crash"
        assert HOSTILE in page.find_element("tag name", "body").text
        assert not page.find_elements("css selector", "script, img") and not loaded(page)
        assert len(page.find_elements("css selector", "#losses polyline")) == 2
        baseline, candidate = (
            [dot.location["x"] for dot in page.find_elements("css selector", f"circle.{side}")]
            for side in ("baseline", "candidate")
        )
        assert len(baseline) == 3 and max(baseline) < min(candidate)
        assert text_of(page, "command").startswith("python -m harness")
