"""Whatever variables and metadata hold, the checks give findings and never raise."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from harness.config.job import Needs
from harness.errors import ConfigError, InputError
from harness.preflight import report
from harness.preflight.facts.host import Claims
from harness.preflight.facts.metadata import Metadata
from harness.preflight.facts.network import Answer
from harness.preflight.facts.packages import Installed, Package
from harness.preflight.facts.services import parse_services
from harness.preflight.pins import read_pins
from harness.preflight.placing import place
from harness.preflight.static import judge
from harness.preflight.xrt import FORMATS, parse_xrt
from tests.preflight.machine import Machine, Verdict

NAMES = [
    *FORMATS,
    *[
        "PJRT_DEVICE",
        "PJRT_SELECT_DEFAULT_DEVICE",
        "PJRT_LOCAL_PROCESS_COUNT",
        "CPU_NUM_DEVICES",
        "XLA_FLAGS",
        "LIBTPU_INIT_ARGS",
        "XLA_USE_SPMD",
        "PT_XLA_DEBUG",
        "TPU_SKIP_MDS_QUERY",
        "TPU_ACCELERATOR_TYPE",
        "TPU_HOST_BOUNDS",
        "TPU_PROCESS_BOUNDS",
        "TPU_CHIPS_PER_HOST_BOUNDS",
        "TPU_CHIPS_PER_PROCESS_BOUNDS",
        "TPU_WORKER_ID",
        "TPU_WORKER_HOSTNAMES",
        "CLOUD_TPU_TASK_ID",
        "TPU_PROCESS_ADDRESSES",
        "TPU_PROCESS_PORT",
        "TPU_VISIBLE_CHIPS",
        "HARNESS_HOSTS",
        "HARNESS_HOST_INDEX",
        "MEGASCALE_NUM_SLICES",
        "MEGASCALE_SLICE_ID",
        "no_proxy",
        "http_proxy",
    ],
]
PIECES = [
    *[
        "0",
        "1",
        "2",
        "8",
        "-1",
        ",",
        ";",
        ":",
        "|",
        "'",
        '"',
        "@",
        "[",
        "]",
        "#",
        "\\",
        "/",
        "://",
        "TPU",
        "CPU",
        "v3-8",
        "v4-16",
        "tpu7x-8",
        "2,2,1",
        "127.0.0.1",
    ],
    *["localservice", "--xla_tpu_x", "redis", "==", "²", "w:0:127.0.0.1", "w;0;127.0.0.1:1"],
    *(" ", "\n", "\udcff", "9" * 5000),
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=5).map("".join) | st.text(max_size=8)
KEYS = ["ACCELERATOR_TYPE", "WORKER_ID", "TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"]
TPU_ENV = TEXT | st.dictionaries(st.sampled_from(KEYS), TEXT).map(
    lambda keys: "".join(f"{key}: '{value}'\n" for key, value in keys.items())
)


@pytest.fixture(scope="module")
def gathered(tmp_path_factory):
    """Facts of a real examination. The checks are pure, so nothing is dialled from here on."""
    with Machine(tmp_path_factory.mktemp("machine")) as machine:
        machine.gke_pod("v4-16")
        modes = [{}, {"runtime.mode": "spmd"}, {"runtime.backend": "eager", "runtime.devices": 3}]
        return machine.examine().examination, [machine.config(keys, needs={}) for keys in modes]


@settings(max_examples=250)
@given(
    changes=st.dictionaries(st.sampled_from(NAMES), TEXT, max_size=6),
    metadata=st.none() | st.builds(Metadata, st.just("server"), TPU_ENV, st.none() | TEXT),
    version=st.sampled_from(["1.5", "1.13", "2.0", "2.1.0+xrt", "2.9.0", "3.0", "odd"]),
    has_chips=st.booleans(),
    mode=st.integers(0, 2),
)
def test_variables_and_metadata(gathered, changes, metadata, version, has_chips, mode):
    examination, configs = gathered
    healthy, config = examination.facts, configs[mode]
    env = changes if metadata else {**healthy.env, **changes}
    xrt = parse_xrt(env)
    xla = Package(name="torch-xla", version=version, folder=healthy.package("torch").folder)
    facts = replace(
        healthy,
        env=env,
        metadata=metadata,
        installed=Installed({**healthy.installed.active, "torch-xla": xla}),
        libraries=replace(healthy.libraries, glibcxx=Version("3.4.30")),
        bus=healthy.bus if has_chips else [],
        xrt=xrt,
        xrt_answers={item.endpoint: Answer("refused") for item in xrt.items if item.endpoint},
    )
    placement = place(config, facts)
    claims = Claims(listeners={}, disks={})

    findings = Verdict(
        judge(config, facts, placement, Needs(), claims, [], for_doctor=True)
    ).findings

    assert placement.devices >= placement.local_devices >= 1
    assert 0 <= placement.host_index < placement.host_count
    if error := report.failure(findings):
        assert len(error.message.encode()) < 6000


@given(TEXT)
def test_services(text):
    try:
        (service,) = parse_services([text])
    except ConfigError:
        return
    assert 0 < service.endpoint.port < 65536


@given(content=st.binary(max_size=30) | TEXT.map(lambda text: text.encode(errors="replace")))
def test_pins(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any-pins.txt"
    path.write_bytes(content)
    try:
        assert all(pin.name for pin in read_pins(path).requirements)
    except InputError as error:
        assert str(path.parent) in error.message
