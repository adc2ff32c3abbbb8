"""The engine on real XLA devices, against itself on the eager runtime."""

import json
import subprocess
import sys

import pytest

from tests.engines import make_runner
from tests.language_models import write_model
from tests.models.xla_cases import CASES, replies
from tests.support import ROOT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # Of the three families, it has the most kinds of tensor to cut.
    write_model(folder := tmp_path_factory.mktemp("model"), "gpt_neox", max_position_embeddings=160)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    command = [sys.executable, "-m", "tests.models.xla_cases", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", [*CASES, "lazy", "random"])
def test_replies_equal_eagers_with_no_compile_after_warm_up(folder, results, case):
    narrow = CASES[case][1] if case == "int8" else {}
    expected, found = replies(make_runner(folder, **narrow)), results[case]
    assert found["tokens"] == expected["tokens"]
    assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-2 if narrow else 1e-4)
    assert found["compiles"] > 0
    assert (found["late_compiles"], found["fallbacks"]) == (0, [])


def test_requests_of_random_lengths_and_settings_all_end_well(results):
    assert results["random"]["endings"] == ["length"] * 200


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_each_device_holds_its_share(results, devices):
    whole, split = results["1 device"], results[f"{devices} devices"]
    weights, cache = whole["weight_bytes"][0] / devices, whole["cache_bytes"][0] / devices
    assert split["weight_bytes"] == pytest.approx([weights] * devices, rel=0.06)
    assert split["cache_bytes"] == [cache] * devices


def test_replicas_each_hold_the_weights_and_their_own_slots(results):
    for kind in ("weight_bytes", "cache_bytes"):
        assert results["2 replicas"][kind] == 2 * results["2 devices"][kind]
