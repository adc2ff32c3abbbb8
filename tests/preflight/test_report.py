import re
import subprocess
import sys

import pytest

from harness.errors import ConfigError
from harness.findings import Finding
from harness.preflight import report
from harness.preflight.catalogue import DESCRIPTIONS, GROUPS
from tests.support import ROOT

FINDINGS = [
    Finding("versions.torch", "fail", "they differ", "It dies.", "pip install it"),
    Finding("mesh.ports", "ok", "free"),
    Finding("mesh.hosts", "warn", "odd \x1b[2J[red]\udcff", "It may.", "unset it"),
    Finding("recipe.mine", "fail", "absent", "It is needed.", "get it"),
]


@pytest.mark.parametrize(
    ("skip", "statuses"),
    [
        (["versions.torch", "probe.numpy"], "skip ok warn fail"),
        (["mesh"], "fail skip skip fail"),
        (["mesh.", "recipe.mine"], "fail skip skip skip"),
        (["mesh.*", "recipe.unreported"], "fail skip skip fail"),
    ],
)
def test_skips(skip, statuses):
    once = report.apply_skips(FINDINGS, skip)
    assert [finding.status for finding in once] == statuses.split()
    assert report.apply_skips(once, skip) == once


def test_every_id_in_the_source_is_registered_and_can_be_skipped():
    spelled = re.compile(rf'(?:Finding\(\s*|\b_?(?:ID|CHECK)\w* = )"((?:{"|".join(GROUPS)})\.\w+)"')
    sources = [path for top in ("harness", "recipes") for path in (ROOT / top).rglob("*.py")]
    ids = {id for path in sources for id in spelled.findall(path.read_text())}
    assert {"services.exposure", "recipe.plan"} <= ids <= set(DESCRIPTIONS)
    assert report.apply_skips([], sorted(ids)) == []


def test_an_unknown_id_gets_the_nearest_one():
    with pytest.raises(ConfigError, match=r"Did you mean 'versions\.libtpu'"):
        report.apply_skips(FINDINGS, ["version.libtpu"])


def test_a_run_shows_only_problems_and_their_text_stays_text(capsys):
    report.show(FINDINGS, everything=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:6] == [
        r"warn mesh.hosts odd \x1b[2J[red]\udcff",
        "It may.",
        "fix: unset it",
        "fail versions.torch they differ",
        "It dies.",
        "fix: pip install it",
    ]
    assert len(lines) == 9


def test_failure():
    assert report.failure(FINDINGS[1:3]) is None
    assert report.failure(FINDINGS).message == (
        "The preflight failed. versions.torch: they differ\n"
        "fix: pip install it\n"
        "Also failed: recipe.mine."
    )


def test_the_page_of_checks_is_current():
    done = subprocess.run(
        [sys.executable, ROOT / "tools/checks_page.py"], capture_output=True, text=True, check=True
    )
    expected = (ROOT / "docs/checks.md").read_text()
    assert done.stdout == expected, "Run .venv/bin/python tools/checks_page.py > docs/checks.md"
