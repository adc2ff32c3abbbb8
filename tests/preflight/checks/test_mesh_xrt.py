import pytest

from tests.preflight.machine import free_port

DEVICE_MAP = "CPU:0;/job:localservice/replica:0/task:0/device:XLA_CPU:0"


@pytest.fixture
def old(machine):
    machine.release("1.13")
    return machine


def test_live_tpu_node(old):
    old.install({"libtpu-nightly": None})
    old.env["XRT_TPU_CONFIG"] = f"tpu_worker;0;127.0.0.1:{old.listener()}"
    verdict = old.examine()
    assert verdict.problems == {}
    assert verdict["runtime.selection"].found.startswith("XRT, because XRT_TPU_CONFIG")
    assert verdict["mesh.xrt_endpoints"].found.endswith("answers")
    assert (verdict.placement.device, verdict.placement.processes) == ("tpu", 8)


def test_each_dead_endpoint_is_named(old, impatient):
    ports = [old.closed_port(), old.black_hole()]
    old.env["XRT_TPU_CONFIG"] = "|".join(
        f"tpu_worker;{n};127.0.0.1:{p}" for n, p in enumerate(ports)
    )
    verdict = old.examine()
    assert verdict.problems == {"mesh.xrt_endpoints": "fail"}
    assert f"{ports[0]} of XRT_TPU_CONFIG refused" in verdict.text("mesh.xrt_endpoints")
    assert f"{ports[1]} of XRT_TPU_CONFIG timed out" in verdict.text("mesh.xrt_endpoints")


def test_a_tpu_vms_own_port_must_be_free_unless_a_server_is_meant_to_run(old):
    old.tpu_vm("v3-8")
    old.env["XRT_TPU_CONFIG"] = f"localservice;0;127.0.0.1:{free_port()}"
    assert old.examine().problems == {}
    old.env["XRT_START_LOCAL_SERVER"] = "0"
    assert old.examine().problems == {"mesh.xrt_endpoints": "fail"}

    old.env["XRT_TPU_CONFIG"] = f"localservice;0;127.0.0.1:{old.listener()}"
    old.holder("/dev/accel0", command="python3 -m torch_xla.core._xrt_run_server 51011")
    assert old.examine().problems == {}
    del old.env["XRT_START_LOCAL_SERVER"]
    assert old.examine().problems == {"mesh.xrt_ports": "fail"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("XRT_TPU_CONFIG", "tpu_worker;0;grpc://127.0.0.1:8470"),
        ("XRT_TPU_CONFIG", "tpu_worker;0;:8470"),
        ("XRT_TPU_CONFIG", "tpu_worker"),
        ("XRT_TPU_CONFIG", "tpu_worker;0;[::1]:8470"),
        ("XRT_TPU_CONFIG", "tpu_worker;0;127.0.0.1:99999"),
        ("XRT_WORKERS", "localservice;0;grpc://127.0.0.1:51011"),
        ("XRT_DEVICE_MAP", "CPU:0"),
        ("XRT_DEVICE_MAP", DEVICE_MAP.replace("task:0", "task:1")),
        ("XRT_MESH_SERVICE_ADDRESS", "127.0.0.1"),
        ("XRT_MESH_CONNECT_WAIT", "5m"),
        ("XRT_LOCAL_WORKER", "localservice:7"),
        ("XRT_SHARD_WORLD_SIZE", "4"),
        ("TPU_NUM_DEVICES", "eight"),
    ],
)
def test_bad_configuration(old, name, value):
    workers = f"localservice:0;grpc://127.0.0.1:{free_port()}"
    old.variables({"XRT_DEVICE_MAP": DEVICE_MAP, "XRT_WORKERS": workers, name: value})
    verdict = old.examine()
    assert verdict.problems == {"mesh.xrt_config": "fail"}
    assert name in verdict["mesh.xrt_config"].found


def test_a_device_map_needs_workers(old):
    old.env["XRT_DEVICE_MAP"] = DEVICE_MAP
    assert "ignored without XRT_WORKERS" in old.examine()["runtime.selection"].found
    old.env["XRT_WORKERS"] = f"localservice:0;127.0.0.1:{free_port()}"
    verdict = old.examine()
    assert (verdict.problems, verdict.placement.device) == ({}, "cpu")


def test_a_mesh_client_needs_its_master(old):
    old.variables({"XRT_MESH_SERVICE_ADDRESS": f"127.0.0.1:{old.closed_port()}"})
    assert old.examine().problems == {"mesh.xrt_config": "fail", "mesh.xrt_endpoints": "fail"}
    old.variables({"XRT_MESH_SERVICE_ADDRESS": f"127.0.0.1:{old.listener()}"})
    old.variables({"XRT_LOCAL_WORKER": "tpu_worker:1"})
    assert old.examine().problems == {}


# Neither needs a resolver: one is no valid name, and the other is an address that is only bound.
@pytest.mark.parametrize(
    ("name", "words"), [("a..b", "not resolve"), ("192.0.2.1", "not this host")]
)
def test_own_name_must_lead_here(old, name, words):
    old.env["XRT_TPU_CONFIG"] = f"tpu_worker;0;127.0.0.1:{old.listener()}"
    verdict = old.examine(own_name=name)
    assert verdict.problems == {"mesh.xrt_host_name": "fail"}
    assert words in verdict["mesh.xrt_host_name"].found


@pytest.mark.parametrize(
    ("version", "env", "runtime", "status"),
    [
        ("1.13", {"PJRT_DEVICE": "CPU"}, "PJRT", "ok"),
        ("1.13", {"PJRT_DEVICE": "CPU", "XRT_MESH_CONNECT_WAIT": "9"}, "PJRT", "warn"),
        ("2.0", {}, "PJRT", "ok"),
        ("2.0", {"XRT_MESH_CONNECT_WAIT": "9"}, "XRT", "fail"),
        ("2.1.0+xrt", {"XRT_MESH_CONNECT_WAIT": "9"}, "XRT", "fail"),
        ("2.1.0", {"XRT_MESH_CONNECT_WAIT": "9"}, "PJRT", "ok"),
    ],
)
def test_selection_follows_the_release(machine, version, env, runtime, status):
    machine.install({"torch_xla": version})
    machine.variables(env)
    finding = machine.examine()["runtime.selection"]
    assert finding.found.startswith(runtime)
    assert finding.status == status


def test_leftovers_fail_unless_the_device_is_explicit(machine):
    port = machine.listener()
    machine.env["XRT_TPU_CONFIG"] = f"tpu_worker;0;127.0.0.1:{port}"
    verdict = machine.examine()
    assert verdict.problems == {"mesh.xrt_leftovers": "fail"}
    assert f"127.0.0.1:{port} answers" in verdict["mesh.xrt_leftovers"].found
    assert "unset XRT_TPU_CONFIG; export PJRT_DEVICE=TPU" in verdict["mesh.xrt_leftovers"].fix

    assert machine.examine({"runtime.device": "cpu"}).problems == {"mesh.xrt_leftovers": "warn"}
    machine.env["PJRT_DEVICE"] = "CPU"
    assert machine.examine().problems == {"mesh.xrt_leftovers": "warn"}
