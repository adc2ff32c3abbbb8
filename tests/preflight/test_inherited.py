"""Variables that would break the workers are dropped, and the slice is judged without them."""

import os
from unittest.mock import patch

import pytest

from harness.preflight import foreign_probe
from harness.preflight.child import Outcome

SPMD, ONE = {"runtime.mode": "spmd"}, {"runtime.devices": 1}
ADDRESSES, PORT, TASK = "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT", "CLOUD_TPU_TASK_ID"
BOUNDS, CHIPS = "TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"
PER_HOST = {ADDRESSES: "127.0.77.1:18476,127.0.77.2:18476", PORT: "18476"}
ONE_CHIP = {BOUNDS: "1,1,1", CHIPS: "1,1,1", "TPU_VISIBLE_CHIPS": "2"}


@pytest.mark.parametrize(
    ("env", "keys", "dropped", "ports"),
    [
        ({ADDRESSES: "local"}, {}, {ADDRESSES}, (8476, 8477, 8478, 8479)),
        (PER_HOST, {}, {ADDRESSES, PORT}, (8476, 8477, 8478, 8479)),
        ({TASK: "0"}, {}, {TASK}, (8476, 8477, 8478, 8479)),
        ({BOUNDS: "1,1,2", CHIPS: "2,2,1"}, {}, {BOUNDS, CHIPS}, (8476, 8477, 8478, 8479)),
        ({CHIPS: "1,1,1"}, {}, {CHIPS}, (8476, 8477, 8478, 8479)),
        (PER_HOST, SPMD, set(), (18476,)),
        ({ADDRESSES: "127.0.77.1:18001,127.0.77.2:18002"}, SPMD, set(), (18002,)),
        ({ADDRESSES: "local", PORT: "18476"}, SPMD, {ADDRESSES, PORT}, (8471,)),
        ({PORT: "70000"}, SPMD, {PORT}, (8471,)),
        ({**PER_HOST, TASK: "1"}, ONE, {ADDRESSES, PORT, TASK}, ()),
        (ONE_CHIP, ONE, set(), ()),
    ],
)
def test_second_host_of_a_pod(machine, env, keys, dropped, ports):
    machine.gke_pod("v4-16", worker=1)
    machine.variables(env)

    run = machine.examine(keys, for_doctor=False)

    assert run.problems == {}
    assert (set(run.placement.dropped_variables), run.placement.mesh_ports) == (dropped, ports)
    assert run.placement.host_index == (0 if keys == ONE else 1)
    doctor = machine.examine(keys)
    assert doctor.problems == ({"mesh.inherited": "warn"} if dropped else {})
    assert all(name in doctor["mesh.inherited"].fix for name in dropped)


@pytest.mark.parametrize(
    ("name", "of_host"),
    [(TASK, "TPU_WORKER_ID"), (BOUNDS, "TPU_HOST_BOUNDS"), (CHIPS, "TPU_CHIPS_PER_HOST_BOUNDS")],
)
def test_the_only_source_of_a_fact_is_kept_and_fails(machine, name, of_host):
    machine.gke_pod("v4-16", worker=1)
    machine.env[name] = machine.env.pop(of_host)
    verdict = machine.examine(for_doctor=False)
    assert verdict.placement.dropped_variables == ()
    assert verdict.problems == {"mesh.inherited": "fail"}
    assert f'export {of_host}="${name}"; unset {name}' in verdict["mesh.inherited"].fix
    assert machine.examine(SPMD).problems == {}


def test_what_is_left_lets_torch_xla_lay_out_every_worker(machine):
    """torch_xla's own function, which only reads and sets variables, is the reference."""
    with patch.dict(os.environ, PJRT_DEVICE="CPU"):
        from torch_xla._internal.tpu import configure_topology

    machine.gke_pod("v4-16", worker=1)
    machine.variables({**PER_HOST, TASK: "1", CHIPS: "1,1,1", "TPU_VISIBLE_CHIPS": "0,1,2,3"})
    dropped = machine.examine().placement.dropped_variables
    left = {name: value for name, value in machine.env.items() if name not in dropped}
    with patch.dict(os.environ, left, clear=True):
        configure_topology(local_rank=3, local_world_size=4)
        env = dict(os.environ)
    assert (env[BOUNDS], env[TASK], env[PORT]) == ("2,2,2", "7", "8479")
    assert (env[ADDRESSES].split(",")[7], env["TPU_VISIBLE_CHIPS"]) == ("127.0.77.2:8479", "3")


def test_a_cpu_job_drops_nothing_and_its_run_does_not_warn(machine):
    machine.tpu_vm("v4-8")
    machine.env[ADDRESSES] = "local"
    verdict = machine.examine({"runtime.device": "cpu"}, for_doctor=False)
    assert (verdict.problems, verdict.placement.dropped_variables) == ({}, ())


def test_another_interpreter_is_probed_without_them(machine, monkeypatch):
    """No child starts: it would be given PJRT_DEVICE=TPU."""
    machine.gke_pod("v5litepod-8")
    machine.variables({PORT: "8471", "TPU_VISIBLE_CHIPS": "0,1"})
    examination = machine.examine().examination
    env = {}

    def run_child(command, seconds, given):
        env.update(given)
        return Outcome(1, "")

    monkeypatch.setattr(foreign_probe, "run_child", run_child)
    foreign_probe.probe_interpreter(machine.config({"preflight.sysroot": None}), examination)
    assert "TPU_WORKER_ID" in env and not {PORT, "TPU_VISIBLE_CHIPS"} & env.keys()


@pytest.mark.parametrize("kind", ["v2-8", "v3-8", "v3-32", "tpu7x-8"])
@pytest.mark.parametrize(("arrange", "env"), [("tpu_vm", {}), ("gke_pod", ONE_CHIP)])
def test_one_device_of_a_chip_that_has_two(machine, kind, arrange, env):
    machine.release("2.9.0")
    getattr(machine, arrange)(kind)
    machine.variables(env)
    verdict = machine.examine({**ONE, "preflight.skip": ["versions.libstdcxx"]}, needs={})
    placed = verdict.placement
    assert verdict.problems == {}
    assert (placed.devices, placed.processes, placed.hosts) == (1, 1, ())
    assert placed.dropped_variables == ()
