"""Paths as people type them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.commands import doctor
from harness.config.arguments import respelled
from harness.config.compose import compose
from harness.config.keys import override
from harness.pod.command import plan_command
from harness.pod.config import PodConfig
from tests.jobs import config_of

NAMES = [
    "données/実験",
    "lr=0.1",
    "day=2024-01-01/run",
    "run[1]",
    "[old] run",
    "[old]",
    "run (copy)",
    "best(1)",
    "it's #1 & more!",
    "{a,b}c",
    "2024_01",
    "1.10",
    "1e3",
    "nan",
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_the_one_that_was_typed(name):
    config = config_of("recipe=resnet50", f"output={name}", f"recipe.data.path={name}")
    assert (config.output, config.recipe.data.path) == (name, name)


@pytest.mark.parametrize(
    ("typed", "paths"),
    [
        ("~/criteo/train.txt", ["~/criteo/train.txt"]),
        ("data/day=*/part_[0-3].parquet", ["data/day=*/part_[0-3].parquet"]),
        ("[~/a, é[1],'b,c',d]", ["~/a", "é[1]", "b,c", "d"]),
        ("${output}/é", ["unused/é"]),
    ],
)
def test_a_key_that_takes_several(typed, paths):
    assert config_of("recipe=dlrm", f"recipe.data.path={typed}").recipe.data.path == paths


@pytest.mark.parametrize("typed", ["~/a", "'~/a'"])
def test_the_home_folder_is_expanded_in_every_key_of_this_host(home, typed):
    keys = ["output", "capture", "write_pins", "python", "preflight.pins", "train.resume"]
    config = compose("doctor", doctor.Config, [f"{key}={typed}" for key in keys])
    found = {config.output, config.capture, config.write_pins, config.python}
    assert found | {config.preflight.pins, config.train.resume} == {f"{home}/a"}


def test_another_hosts_home_is_not_ours(home):
    keys = ["hosts=[a]", "folder=~/work", "python=~/py", "files=[~/a]", "args=[output=~/é]"]
    config = compose("pod", PodConfig, keys)
    assert (config.folder, config.python, config.files) == ("~/work", "~/py", [f"{home}/a"])
    assert plan_command(config).output == "~/é"


def test_a_command_reads_and_writes_where_it_was_told(command, tmp_path, home):
    (home / "é=[1].log").write_text("nothing\n")
    assert command("explain", "log=~/é=[1].log", "output=~/a (b)")[0] == 0
    assert command("explain", "-m", "log=~/é=[1].log,~/absent", "output='~/sweep'")[0] == 2
    codes = [
        json.loads((home / folder / "result.json").read_text())["exit_code"]
        for folder in ("a (b)", "sweep/0", "sweep/1")
    ]
    assert (codes, list(tmp_path.iterdir())) == ([0, 0, 2], [home])


def test_a_config_folder_may_be_under_home(command, home):
    (home / "site").mkdir()
    (home / "site/mine.yaml").write_text("# @package _global_\nseed: 41\n")
    assert "seed: 41" in command("--config-dir=~", "--cfg", "job", "+site=mine")[1]


@given(st.text("ab~=[](){},'\"\\ é$", max_size=8))
def test_respelling_is_final_and_spares_what_hydra_reads(text):
    once = respelled(f"key={text}")
    assert respelled(once) == once
    assert respelled(override("key", text)) == override("key", text)
