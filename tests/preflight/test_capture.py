"""Captures: stock hosts, the round trip, secrets and bad files.

Each report in test_reports.py, and each variable in test_variables.py, makes the round trip too.
"""

import builtins
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.commands.doctor import Config
from harness.config.compose import compose
from harness.errors import InputError
from harness.preflight import checks, inherited, placing, report, topology, xrt
from harness.preflight.capture.format import read_capture
from harness.preflight.capture.judging import examine_capture
from harness.preflight.capture.sharing import shared_variables
from tests.preflight.machine import Verdict, write
from tests.support import run_harness

HOSTS = Path(__file__).with_name("hosts")
KAGGLE = json.loads((HOSTS / "kaggle-v5e-8/host.json").read_text())
SLOW, MENDED = {"resources.huge_pages": "warn"}, {"mesh.inherited": "warn"}
ADDRESSES, PORT = "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"


@pytest.fixture(scope="module")
def configs():
    keys = {"doctor": [], "spmd": ["runtime.mode=spmd"], "dlrm": ["recipe=dlrm"]}
    return {name: compose("doctor", Config, [*some, "output=x"]) for name, some in keys.items()}


@pytest.mark.parametrize(
    ("name", "devices", "processes", "dropped", "warnings", "under_spmd", "spmd_ports"),
    [
        ("colab-v5e-1", 1, 1, (), SLOW, SLOW | {"mesh.topology": "warn"}, ()),
        ("kaggle-v5e-8", 8, 8, (ADDRESSES,), SLOW | MENDED, SLOW, ()),
        ("vm-v3-8", 8, 4, (), {}, {}, ()),
        ("gke-v5e-16", 16, 4, (), {}, {}, (8471,)),
        ("gke-tpu7x-16", 16, 8, (ADDRESSES, PORT), MENDED, {}, (8476,)),
    ],
)
def test_stock_host(configs, name, devices, processes, dropped, warnings, under_spmd, spmd_ports):
    capture = read_capture(HOSTS / name)
    assert capture.reconstructed
    plain, spmd, dlrm = (Verdict(examine_capture(config, capture)) for config in configs.values())
    placed = plain.placement
    assert (placed.device, placed.devices, placed.processes) == ("tpu", devices, processes)
    assert (placed.dropped_variables, plain.problems, dlrm.problems) == (
        dropped,
        warnings,
        warnings,
    )
    assert dlrm["resources.device_memory"].status == "ok"
    assert (spmd.problems, spmd.placement.mesh_ports) == (under_spmd, spmd_ports)
    assert spmd.placement.dropped_variables == ()


def test_a_pods_capture_passes_the_real_command_without_roll_call_or_probe(tmp_path):
    arguments = [f"from_capture={HOSTS}/gke-tpu7x-16", "preflight.services=127.0.0.1:1"]
    done = run_harness(tmp_path, "doctor", *arguments, env={"XLA_USE_SPMD": "1"})
    assert (done.code, "reconstructed" in done.text) == (0, True), done.text
    assert done.result["environment"]["host"] == "gke-tpu7x-16"
    assert done.finding("probe.devices")["status"] == "skip"
    assert done.finding("services.reachable")["status"] == "skip"


def test_the_real_command_gives_the_same_findings_and_stores_no_secret(machine):
    machine.tpu_vm("v6e-8")
    machine.attributes["tpu-env"] += "SERVICE_ACCOUNT: 'hush1'\n"
    machine.holder("/dev/vfio/2", command="python train.py --key hush2")
    machine.holder("/dev/vfio/3", pid=4243, command="trainer hush3")
    machine.install({"mine": ["1", "absent @ https://127.0.0.1/hush4/a.whl ; os_name == 'posix'"]})
    names = ("DATABASE", "TPU_NAME", "XRT_OTHER", "MEGASCALE_OTHER", "PJRT_DEVICES", "no_proxy")
    machine.variables(dict.fromkeys(names, "hush5") | {"http_proxy": "http://hush6@127.0.0.1:1"})
    machine.variables({"XLA_USE_SPMD": "1"})
    machine.variables({"HF_TOKEN": "hush7hush7", "LIBTPU_INIT_ARGS": "--a=hush7hush7 --b=\udcff"})
    service = f"redis://hush8:hush9@127.0.0.1:{machine.closed_port()}/hush0"
    script = write(machine.folder / "train.py", "import jax")
    job = ["recipe=script", f"recipe.entry={script}"]
    folder = machine.folder / "new/capture"

    live = machine.doctor(*job, f"preflight.services=['{service}']", f"capture={folder}")
    script.unlink()
    stored = run_harness(machine.folder / "again", "doctor", *job, f"from_capture={folder}")

    def static(done):
        return [found for found in done.result["preflight"] if not found["id"].startswith("probe")]

    assert (live.code, stored.code) == (3, 3), live.text + stored.text
    assert static(stored) == static(live)
    assert stored.result["environment"] == live.result["environment"]
    assert "mine 1 needs absent" in stored.text
    assert re.findall(r"hush\d", (folder / "host.json").read_text()) == []


def test_judging_looks_at_nothing_on_this_machine(machine, monkeypatch):
    machine.tpu_vm("v4-16")
    machine.env["TPU_LIBRARY_PATH"] = str(write(machine.site / "libtpu/libtpu.so"))
    write(machine.site / "torch/version.py", "git_version = 'abcdef12'")
    live, config = machine.examine(), machine.config()
    machine.replay(live)
    capture = read_capture(machine.folder / "capture")

    with monkeypatch.context() as patch:
        for module, names in {
            socket: ("socket", "getaddrinfo", "gethostname"),
            os: ("stat", "lstat", "listdir", "scandir", "access"),
            Path: ("open",),
            builtins: ("open",),
            subprocess: ("Popen",),
        }.items():
            for name in names:
                patch.setattr(module, name, None)
        stored = examine_capture(config, capture)

    assert (stored.findings, live.problems) == (live.findings, {})
    assert stored.environment["revisions"] == {"torch": "abcdef12"}


def test_every_variable_that_a_check_names_is_captured():
    files = [*Path(checks.__file__).parent.glob("*.py")]
    files += [Path(module.__file__) for module in (inherited, placing, topology, xrt)]
    names = set(re.findall(r'"([A-Z]+_[A-Z0-9_]+)"', "".join(map(Path.read_text, files))))
    not_stored_as_such = {"HF_HOME", "XDG_CACHE_HOME", "ACCELERATOR_TYPE", "WORKER_ID", "NO_PROXY"}
    assert names - shared_variables(dict.fromkeys(names, "1")).keys() == not_stored_as_such


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read"),
        (json.dumps(KAGGLE)[:300], "damaged, or not a capture"),
        ("[" * 100_000, "damaged, or not a capture"),
        (" " * 17_000_000, "too large"),
        ({"schema": 1}, "not a capture of a host"),
        (KAGGLE | {"version": 2, "bus": "new"}, "version 2.*Upgrade"),
        (KAGGLE | {"version": "1"}, "no known version"),
        (KAGGLE | {"memory": {"available": "much"}}, "damaged: memory.available"),
        (KAGGLE | {"env": {"XRT_TPU_CONFIG": "w;0;127.0.0.1:1"}}, "lacks an endpoint"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_capture_is_refused(tmp_path, content, words):
    if content:
        write(tmp_path / "host.json", content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=words):
        read_capture(tmp_path)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value[:4])):
            yield from places(value[key], (*path, key))


@settings(max_examples=300)
@given(
    place=st.sampled_from(list(places(KAGGLE))[1:]),
    value=st.sampled_from([None, "", "x\0\udcff", -1, 0, 2**63, "9" * 400, 1e300, [], {}, True]),
)
def test_any_damage_is_refused_or_judged(configs, tmp_path_factory, place, value):
    parts = holder = json.loads(json.dumps(KAGGLE))
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    path = write(tmp_path_factory.getbasetemp() / "damaged.json", json.dumps(parts))
    try:
        capture = read_capture(path)
    except InputError as error:
        assert str(path) in error.message
    else:
        report.failure(Verdict(examine_capture(configs["doctor"], capture)).findings)
