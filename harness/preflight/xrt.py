"""XRT, the runtime of torch_xla up to 2.0: its variables, and when a release selects it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from harness.preflight.facts.network import Endpoint, parse_endpoint
from harness.preflight.releases import Build
from harness.preflight.topology import whole_number

DEFAULT_DEVICES = 8
# The module of the background server, which owns the chips and the port by design.
SERVER_MODULE = "_xrt_run_server"

_JOB = r"(?P<job>\w+)"
_TASK = r"(?P<task>[0-9]{1,9})"
# Per variable: the pattern of one entry, and an example. Lists are joined by `|`.
FORMATS = {
    "XRT_TPU_CONFIG": (
        rf"{_JOB};{_TASK};(?P<address>[\w.-]+:\d+)",
        "tpu_worker;0;TPU_IP:8470 (TPU Node) or localservice;0;localhost:51011 (TPU VM)",
    ),
    "XRT_WORKERS": (
        rf"{_JOB}:{_TASK};(?:grpc://)?(?P<address>.+)",
        "localservice:0;grpc://localhost:51011",
    ),
    "XRT_DEVICE_MAP": (
        rf"(?P<kind>[A-Z]+):\d+;/job:{_JOB}/replica:\d+/task:{_TASK}/device:\w+:\d+",
        "CPU:0;/job:localservice/replica:0/task:0/device:XLA_CPU:0",
    ),
    "XRT_MESH_SERVICE_ADDRESS": (r"(?P<address>.+)", "MASTER_IP:8477"),
    "XRT_LOCAL_WORKER": (rf"{_JOB}:{_TASK}", "localservice:0"),
    "XRT_MULTI_PROCESSING_DEVICE": (r"(?P<kind>[A-Z]+):\d+", "TPU:0"),
    "XRT_MESH_CONNECT_WAIT": (r"0*[1-9]\d{0,8}", "300 (seconds)"),
    "XRT_SHARD_WORLD_SIZE": (r"0*[1-9]\d{0,8}", "4 (hosts)"),
    "XRT_SHARD_ORDINAL": (r"\d{1,9}", "0"),
    "XRT_HOST_ORDINAL": (r"\d{1,9}", "0"),
    "XRT_SHARD_LOCAL_ORDINAL": (r"\d{1,9}", "0"),
    "XRT_START_LOCAL_SERVER": (r"\d|true|false", "0 or 1"),
    "TPU_NUM_DEVICES": (r"\d{1,9}", "8"),
    "GPU_NUM_DEVICES": (r"\d{1,9}", "1"),
}
_LISTS = ("XRT_TPU_CONFIG", "XRT_WORKERS", "XRT_DEVICE_MAP")


@dataclass(frozen=True, kw_only=True)
class Item:
    """One entry of one variable."""

    variable: str
    # `name:task`
    worker: str | None
    endpoint: Endpoint | None
    kind: str | None


@dataclass(frozen=True)
class XrtConfig:
    env: Mapping[str, str]
    items: list[Item] = field(default_factory=list)
    # By variable, its first entry that cannot be read.
    malformed: dict[str, str] = field(default_factory=dict)

    def of(self, *variables: str) -> list[Item]:
        return [item for item in self.items if item.variable in variables]

    @property
    def source(self) -> str | None:
        """The variable that configures XRT: the first match wins."""
        has = self.env.get
        candidates = {
            "XRT_TPU_CONFIG": has("XRT_TPU_CONFIG"),
            "TPU_NUM_DEVICES": whole_number(has("TPU_NUM_DEVICES")),
            "GPU_NUM_DEVICES": whole_number(has("GPU_NUM_DEVICES")),
            "XRT_WORKERS": has("XRT_DEVICE_MAP") and has("XRT_WORKERS"),
            "XRT_MESH_SERVICE_ADDRESS": has("XRT_MESH_SERVICE_ADDRESS"),
            # xmp.spawn makes a configuration of it.
            "CPU_NUM_DEVICES": whole_number(has("CPU_NUM_DEVICES")),
        }
        return next((name for name, matches in candidates.items() if matches), None)

    @property
    def wants_tpu(self) -> bool:
        if self.source == "XRT_WORKERS":
            return any(item.kind == "TPU" for item in self.of("XRT_DEVICE_MAP"))
        return self.source not in (None, "GPU_NUM_DEVICES", "CPU_NUM_DEVICES")

    @property
    def devices_per_host(self) -> int:
        return whole_number(self.env.get("TPU_NUM_DEVICES")) or DEFAULT_DEVICES

    @property
    def uses_tpu_node(self) -> bool:
        """Whether the chips are in another machine."""
        names = [item.worker or "" for item in self.of(self.source or "")]
        # A TPU VM's worker is `localservice`, or in a pod `c_localservice`.
        return self.wants_tpu and bool(names) and not any("localservice" in name for name in names)

    @property
    def is_mesh_master(self) -> bool:
        ordinal = self.env.get("XRT_HOST_ORDINAL") or self.env.get("XRT_SHARD_ORDINAL")
        return self.source != "XRT_MESH_SERVICE_ADDRESS" and not whole_number(ordinal)

    @property
    def starts_server(self) -> bool:
        return self.env.get("XRT_START_LOCAL_SERVER") not in ("0", "false")

    def is_served_here(self, item: Item) -> bool:
        """Whether the job itself opens this endpoint, on this host."""
        if item.variable == "XRT_MESH_SERVICE_ADDRESS":
            return self.is_mesh_master
        # XRT starts a server for this job name and no other.
        if not (item.worker or "").startswith("localservice:") or not self.starts_server:
            return False
        own, workers = self.env.get("XRT_LOCAL_WORKER"), self.of(item.variable)
        return item.worker == own if own and len(workers) > 1 else item == workers[0]


def parse_xrt(env: Mapping[str, str]) -> XrtConfig:
    config = XrtConfig(env)
    for variable, (pattern, _) in FORMATS.items():
        text = env.get(variable)
        if not text:
            continue
        for entry in text.split("|") if variable in _LISTS else [text]:
            item = _parse_entry(variable, pattern, entry)
            if item:
                config.items.append(item)
            else:
                config.malformed.setdefault(variable, entry)
    return config


def _parse_entry(variable: str, pattern: str, entry: str) -> Item | None:
    found = re.fullmatch(pattern, entry, re.ASCII)
    if not found:
        return None
    parts = found.groupdict()
    endpoint = parse_endpoint(parts.get("address", ""))
    if "address" in parts and not endpoint:
        return None
    worker = f"{parts['job']}:{int(parts['task'])}" if "job" in parts else None
    return Item(variable=variable, worker=worker, endpoint=endpoint, kind=parts.get("kind"))


def xrt_variables(env: Mapping[str, str]) -> list[str]:
    return sorted(name for name in env if name.startswith("XRT_"))


def selects_xrt(build: Build | None, env: Mapping[str, str]) -> bool:
    if not build or not build.has_xrt or env.get("PJRT_DEVICE"):
        return False
    if build.series < (2, 0):
        return True
    no_default = env.get("PJRT_SELECT_DEFAULT_DEVICE") == "0" or "PJRT_DEVICE" in env
    return no_default or "GPU_NUM_DEVICES" in env or bool(xrt_variables(env))
