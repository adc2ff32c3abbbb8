"""Exit 0 means that every job of a sweep ran and passed."""

import pytest
import yaml

from harness.commands import explain
from harness.errors import Interrupted


@pytest.fixture(autouse=True)
def log(tmp_path):
    (tmp_path / "a.log").write_text("nothing\n")


def table(text):
    return [line.split() for line in text.partition(" passed.\n")[2].splitlines()[:3]]


@pytest.mark.parametrize("kind", ["launcher", "sweeper"])
def test_a_plugin_that_would_run_the_jobs_is_refused(command, tmp_path, kind):
    (tmp_path / "hydra" / kind).mkdir(parents=True)
    (tmp_path / "hydra" / kind / "other.yaml").write_text("_target_: hydra_plugins.other.Other\n")
    code, text = command("explain", "-cd", ".", "-m", f"hydra/{kind}=other", "log=a.log")
    assert (code, f"Use hydra/{kind}=basic" in text) == (2, True), text
    assert not (tmp_path / "outputs").exists()


def test_a_sweep_goes_on_past_a_failure_and_ends_with_a_table(command, tmp_path):
    code, text = command("explain", "-m", "log=b.log,a.log", "output=o")
    assert (code, "1 of 2 jobs passed." in text) == (2, True)
    assert table(text) == [
        ["job", "log", "outcome", "folder"],
        ["0", "b.log", "exit", "2:", "input", "o/0"],
        ["1", "a.log", "passed", "o/1"],
    ]
    record = yaml.safe_load((tmp_path / "o/multirun.yaml").read_text())
    assert record["hydra"]["overrides"]["task"] == ["log=b.log,a.log", "output=o"]


def test_the_table_has_the_figures_and_the_jobs_that_a_signal_cut_off(command, monkeypatch):
    def execute(config, result):
        result.metrics = {"losses": [2.0, 0.5], "auc": 0.75}
        raise Interrupted("Stopped.", 15)

    monkeypatch.setattr(explain, "execute", execute)
    code, text = command("explain", "-m", "log=a,b", "output=o")
    assert code == 143
    assert table(text) == [
        ["job", "log", "outcome", "loss", "auc", "folder"],
        ["0", "a", "exit", "143:", "signal", "0.5", "0.7500", "o/0"],
        ["1", "b", "not", "run", "-", "-", "-"],
    ]


def test_hydras_own_keys_still_shape_a_sweep(command, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/both.yaml").write_text(
        "# @package hydra\nmode: MULTIRUN\nsweeper: {params: {log: 'a.log,b.log'}}\n"
        "job: {config: {override_dirname: {exclude_keys: [site]}}}\n"
    )
    keys = ["+site=both", "hydra.sweep.dir=o", "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    command("explain", "-cd", ".", *keys)
    folders = {path.parent.name for path in tmp_path.glob("o/*/result.json")}
    assert folders == {"log=a.log", "log=b.log"}


def test_a_key_of_hydras_that_does_nothing_is_named(command):
    code, text = command("explain", "log=a.log", "hydra.job.chdir=true")
    assert (code, "hydra.job.chdir has no effect" in text) == (0, True)
