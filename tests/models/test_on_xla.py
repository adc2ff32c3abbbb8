"""The engine on real XLA devices, against itself on the eager runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness.programs import hlo
from harness.programs.dumps import compiled
from tests.engines import make_runner
from tests.language_models import write_model
from tests.models.xla_cases import CASES, CONTEXT, replies
from tests.support import ROOT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # It has the most kinds of tensor to cut.
    write_model(
        folder := tmp_path_factory.mktemp("model"), "gpt_neox", max_position_embeddings=CONTEXT
    )
    return folder


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    return tmp_path_factory.mktemp("dumps")


@pytest.fixture(scope="module")
def results(folder, dumps):
    command = [sys.executable, "-m", "tests.models.xla_cases", folder, dumps]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", [*CASES, "lazy"])
def test_replies_equal_eagers_with_no_compile_after_warm_up(folder, results, case):
    narrow = CASES[case][1] if case == "disk offload" else {}
    expected, found = replies(make_runner(folder, context=CONTEXT, **narrow)), results[case]
    assert found["tokens"] == expected["tokens"]
    assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-2 if narrow else 1e-4)
    assert found["compiles"] > 0
    assert (found["late_compiles"], found["fallbacks"]) == (0, [])


def test_requests_of_random_lengths_and_settings_all_end_well(results):
    assert results["1 device"]["endings"] == ["length"] * 40


def opcodes_outside_loops(module, computation):
    for instruction in module.computations[computation]:
        yield instruction.opcode
        for called in instruction.called if instruction.opcode != "while" else ():
            yield from opcodes_outside_loops(module, called)


def test_a_greedy_step_pays_for_no_softmax_and_no_noise(results, dumps):
    """In the compiled sampler, they are all still within the loops that greedy rows skip."""
    samplers = [text for text in map(Path.read_text, compiled(dumps)) if " log-plus-one(" in text]
    assert samplers
    for text in samplers:
        module = hlo.parse(text)
        always = set(opcodes_outside_loops(module, module.entry))
        assert "while" in always
        assert not always & {"exponential", "log", "log-plus-one"}


def test_a_tpus_layout_and_bf16_matmuls_stay_close(results):
    found, scored = results["as a TPU"], slice(39)
    errors = np.subtract(found["logprobs"][scored], results["1 device"]["logprobs"][scored])
    assert 0 < np.abs(errors).mean() < 0.06
    assert (found["late_compiles"], found["fallbacks"]) == (0, [])


def test_each_device_holds_its_share_of_the_weights_and_of_its_replicas_slots(results):
    whole, split = results["1 device"], results["2 replicas"]
    assert split["weight_bytes"] == pytest.approx([whole["weight_bytes"][0] / 4] * 8, rel=0.06)
    assert split["cache_bytes"] == [whole["cache_bytes"][0] / 4] * 8
