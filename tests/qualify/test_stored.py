"""Baselines and results as files, and `compare`."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from harness.config.compose import compose
from harness.config.job import JobConfig
from harness.config.keys import override
from harness.errors import ConfigError, InputError
from harness.qualify.config import QualifyConfig
from harness.qualify.stored import read_baseline, write_baseline
from tests.qualify.metrics import case, measured
from tests.support import run_harness

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).with_name("baseline_format_1.json")
SOME = measured({"a": case(losses=[1.5, 1e-07], samples={"step_ms": [10, 10.1, 9.9]})})


def test_a_baseline_of_format_1_opens_whole():
    assert read_baseline(str(FORMAT_1)).model_dump(exclude_unset=True) == json.loads(
        FORMAT_1.read_text()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_reads_back_however_an_editor_saved_it(tmp_path, encoding):
    write_baseline(SOME, path := tmp_path / "baseline.json")
    assert '"step_ms": [10.0, 10.1, 9.9]' in path.read_text()
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert read_baseline(str(tmp_path)) == SOME


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("<<<<<<< HEAD\n{}", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "kinds"),
        ("{}", "no 'preflight'"),
        ('{"baseline_format": 2}', "newer harness"),
        ('{"command": "doctor", "preflight": []}', "result of `doctor`"),
        (SOME.model_dump_json().replace("10.1", "0"), "cases.a.samples.step_ms.1"),
        (SOME.model_dump_json().replace("10.1", "NaN"), "cases.a.samples.step_ms.1"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, text, words):
    (tmp_path / "baseline.json").write_text(text)
    with pytest.raises(InputError, match=words):
        read_baseline(str(tmp_path))


def write_run(folder, code=0, batch=64, **metrics):
    folder.mkdir()
    result = {"schema": 1, "command": "run", "exit_code": code, "preflight": [], "failure": None}
    result["config"] = {"output": str(folder), "train": {"batch_size": batch}}
    result["environment"] = {"device": "cpu", "devices": 1}
    result["metrics"] = {"losses": [1.0, 0.5], "compiles": 2, "step_ms": 5.0} | metrics
    (folder / "result.json").write_text(json.dumps(result))
    return folder


@pytest.mark.parametrize(
    ("candidate", "keys", "code"),
    [
        ({}, [], 0),
        ({}, ["strict=true"], 8),
        ({"compiles": 3}, [], 7),
        ({"batch": 32}, [], 8),
        ({"code": 4}, [], 4),
    ],
)
def test_compare_judges_two_runs(tmp_path, candidate, keys, code):
    sides = write_run(tmp_path / "a"), write_run(tmp_path / "b", **candidate)
    done = run_harness(
        tmp_path / "o", "compare", f"baseline={sides[0]}", f"candidate={sides[1]}", *keys
    )
    assert (done.code, done.result["exit_code"]) == (code, code), done.text
    assert all((done.output / name).exists() for name in ("junit.xml", "report.md", "report.html"))


def test_compare_saves_a_baseline_and_never_replaces_its_inputs(tmp_path):
    run = write_run(tmp_path / "a")
    before = (run / "result.json").read_text()
    assert run_harness(run, "compare", f"candidate={run}", f"baseline={run}").code == 2
    assert (run / "result.json").read_text() == before
    done = run_harness(tmp_path / "o", "compare", f"candidate={run}", f"save_baseline={tmp_path}/b")
    assert (done.code, read_baseline(f"{tmp_path}/b")) == (0, read_baseline(str(run)))


def test_saving_loses_no_case_and_accepts_no_wrong_result(tmp_path):
    write_baseline(SOME, path := tmp_path / "b" / "baseline.json")
    keys = (f"candidate={write_run(tmp_path / 'run')}", f"save_baseline={path}")
    done = run_harness(tmp_path / "o", "compare", *keys)
    assert (done.code, "lack: a" in done.text, read_baseline(str(path))) == (2, True, SOME)
    path.unlink()
    other = write_run(tmp_path / "other", losses=[1.0, 0.9])
    done = run_harness(tmp_path / "o", "compare", *keys, f"baseline={other}")
    assert (done.code, path.exists()) == (6, False)


def test_what_an_earlier_command_left_cannot_pass_for_this_ones(tmp_path):
    good, bad = write_run(tmp_path / "good"), write_run(tmp_path / "bad", code=4)
    write_baseline(read_baseline(str(good)), bad / "baseline.json")
    for candidate, code, verdict in ((bad, 4, "crash"), (good / "absent", 2, "bad input")):
        done = run_harness(tmp_path / "o", "compare", f"candidate={candidate}", f"baseline={good}")
        assert (done.code, verdict in (done.output / "report.md").read_text()) == (code, True)


@pytest.mark.parametrize("suite", ["smoke", "release"])
@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_every_built_in_case_is_a_valid_run_with_the_users_keys(suite, device):
    config = compose("qualify", QualifyConfig, [f"suite={suite}", "runtime.devices=2"])
    for one in config.cases().values():
        job = compose("config", JobConfig, one.workload(device).args)
        assert (job.runtime.devices, job.runtime.compile_cache, job.watchdog.restarts) == (
            2,
            False,
            0,
        )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ([], "Choose a suite"),
        (["suite=smok"], "smoke"),
        (["suite=smoke", "only=dlmr"], "dlrm"),
        (["suite=smoke", "recipe=dlrm"], "takes suite=NAME"),
        (["suite=smoke", "suite.cases.dlrm.steps=1"], "at least 2"),
    ],
)
def test_a_bad_suite_is_refused(tmp_path, keys, words):
    done = run_harness(tmp_path, "qualify", *keys)
    assert (done.code, words in done.text) == (ConfigError.exit_code, True), done.text


@given(st.text("ab ,'\"\\${}[]=:é", max_size=10))
def test_any_text_reaches_a_case_unchanged(text):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    [value] = OverridesParser.create().parse_override(override("key", [text])).value()
    assert OmegaConf.create({"key": value}).key == text
