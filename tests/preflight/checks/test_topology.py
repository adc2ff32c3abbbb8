import pytest

from harness.preflight.facts.metadata import choose_server


@pytest.mark.parametrize(
    ("name", "value", "check"),
    [
        ("TPU_ACCELERATOR_TYPE", None, "mesh.topology"),
        ("TPU_ACCELERATOR_TYPE", "tpu-v5-lite-podslice", "mesh.topology"),
        ("TPU_ACCELERATOR_TYPE", "v4-32", "mesh.topology"),
        ("TPU_HOST_BOUNDS", None, "mesh.topology"),
        ("TPU_HOST_BOUNDS", "2x2", "mesh.topology"),
        ("TPU_HOST_BOUNDS", "2,1,1", "mesh.topology"),
        ("TPU_CHIPS_PER_HOST_BOUNDS", "2,4,1", "mesh.topology"),
        ("TPU_WORKER_HOSTNAMES", "127.0.77.1,127.0.77.2", "mesh.topology"),
        ("TPU_WORKER_HOSTNAMES", None, "mesh.topology"),
        ("TPU_WORKER_HOSTNAMES", "127.0.77.1:8471,127.0.77.2,127.0.77.3,127.0.77.4", "mesh.hosts"),
        ("TPU_WORKER_ID", "4", "mesh.hosts"),
        ("TPU_WORKER_ID", None, "mesh.hosts"),
    ],
)
def test_broken_gke_variables(machine, name, value, check):
    machine.gke_pod("v5litepod-16")
    del machine.env[name]
    machine.variables({name: value} if value else {})
    verdict = machine.examine()
    assert verdict.problems == {check: "fail"}
    assert name in verdict[check].found


@pytest.mark.parametrize(
    ("key", "old", "new", "check"),
    [
        ("tpu-env", "WORKER_ID: '0'", "WORKER_ID: '2'", "mesh.hosts"),
        ("tpu-env", "ACCELERATOR_TYPE", "<html>", "mesh.topology"),
        ("tpu-env", "1,1,2", "1,1,4", "mesh.topology"),
        ("worker-network-endpoints", "w-1:1:", "", "mesh.hosts"),
        ("worker-network-endpoints", ",w-1:1:127.0.77.2", "", "mesh.topology"),
    ],
)
def test_broken_metadata(machine, key, old, new, check):
    machine.tpu_vm("v4-16")
    machine.attributes[key] = machine.attributes[key].replace(old, new)
    assert machine.examine().problems == {check: "fail"}


def test_metadata_is_retried_and_a_missing_key_is_named(machine):
    machine.tpu_vm("v4-8")
    machine.statuses = [503]
    assert machine.examine().problems == {}
    del machine.attributes["worker-network-endpoints"]
    assert "404 for worker-network-endpoints" in machine.examine()["mesh.metadata"].found


def test_the_import_needs_metadata_on_a_tpu_host_even_for_the_cpu(machine):
    machine.tpu_vm("v4-8")
    machine.attributes.clear()
    assert machine.examine({"runtime.device": "cpu"}).problems == {"mesh.metadata": "fail"}
    assert machine.examine({"runtime.backend": "eager"}).problems == {"mesh.metadata": "warn"}


def test_the_clouds_server_is_chosen_only_for_real_chips():
    assert choose_server({}, real_chips=False) is None
    assert choose_server({}, real_chips=True) == "metadata.google.internal"
    assert choose_server({"TPU_SKIP_MDS_QUERY": "0"}, real_chips=True) is None


def test_under_a_sysroot_no_server_is_asked_unless_named(machine, monkeypatch):
    monkeypatch.setattr("harness.preflight.facts.metadata.fetch_metadata", pytest.fail)
    machine.chips("v4")
    verdict = machine.examine()
    assert verdict.problems == {}
    assert verdict["mesh.metadata"].status == verdict["mesh.topology"].status == "skip"


def test_a_proxy_in_torch_xlas_way_warns_and_is_not_used(machine):
    machine.tpu_vm("v4-8")
    machine.env["http_proxy"] = f"http://127.0.0.1:{machine.closed_port()}"
    verdict = machine.examine()
    assert (verdict.problems, len(machine.requests)) == ({"mesh.metadata": "warn"}, 2)
    machine.env["no_proxy"] = "localhost,.internal"
    assert machine.examine().problems == {}


def test_a_lone_chip_under_bounds_of_four(machine):
    machine.gke_pod("v5litepod-1")
    machine.variables({"TPU_ACCELERATOR_TYPE": "v5e-1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"})
    assert machine.examine().problems == machine.examine({"runtime.device": "cpu"}).problems == {}
    assert machine.examine({"runtime.mode": "spmd"}).problems == {"mesh.topology": "warn"}
