"""The two instance attributes that torch_xla reads from the cloud's metadata server."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

from harness.preflight.facts.network import TIMEOUT_S

DEFAULT_SERVER = "metadata.google.internal"

_ATTEMPTS = 3
_PAUSE_S = 0.2
_LONGEST_ANSWER = 1 << 20


@dataclass(frozen=True)
class Metadata:
    server: str
    tpu_env: str | None = None
    endpoints: str | None = None
    # Why one of them is missing, as a predicate: "answers 404 for tpu-env".
    problem: str | None = None


def choose_server(env: Mapping[str, str], real_chips: bool) -> str | None:
    """The cloud's own address is asked only from a real TPU host."""
    if env.get("TPU_SKIP_MDS_QUERY"):
        return None
    return env.get("GCE_METADATA_HOST") or (DEFAULT_SERVER if real_chips else None)


def fetch_metadata(server: str) -> Metadata:
    values: list[str] = []
    for key in ("tpu-env", "worker-network-endpoints"):
        try:
            status, text = _get_patiently(server, key)
        except TimeoutError:
            problem = silent(server).problem
        except (OSError, HTTPException, ValueError, OverflowError) as error:
            problem = f"cannot be reached ({getattr(error, 'strerror', None) or error!r})"
        else:
            if status == 200:
                values.append(text)
                continue
            problem = f"answers {status} for {key}"
        return Metadata(server, values[0] if values else None, None, problem)
    return Metadata(server, *values)


def silent(server: str) -> Metadata:
    return Metadata(server, problem=f"timed out after {TIMEOUT_S:g} s")


def _get_patiently(server: str, key: str) -> tuple[int, str]:
    """The server refuses or answers 5xx for a moment while it restarts."""
    for _ in range(_ATTEMPTS - 1):
        try:
            status, text = _get(server, key)
            if status < 500:
                return status, text
        except ConnectionError:
            pass
        time.sleep(_PAUSE_S)
    return _get(server, key)


def _get(server: str, key: str) -> tuple[int, str]:
    # Not urllib, which would follow redirects and proxies to other hosts.
    connection = HTTPConnection(server, timeout=TIMEOUT_S)
    try:
        path = f"/computeMetadata/v1/instance/attributes/{key}"
        connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
        response = connection.getresponse()
        return response.status, response.read(_LONGEST_ANSWER).decode(errors="replace")
    finally:
        connection.close()
