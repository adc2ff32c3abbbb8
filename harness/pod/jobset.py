"""The same job as a Kubernetes JobSet for one TPU slice on GKE."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from harness.console import say, warn
from harness.errors import ConfigError, ExitCode
from harness.pod.command import SHARED_MOUNT, PodCommand
from harness.pod.config import GkeConfig, PodConfig
from harness.redact import redact_json

_CONTAINER = "harness"
# The same job would end the same way again.
_FINAL_EXITS = (
    ExitCode.BAD_INPUT,
    ExitCode.PREFLIGHT,
    ExitCode.WRONG_RESULT,
    ExitCode.REGRESSION,
    ExitCode.UNDECIDED,
)
# One node may have the image already, while another pulls several GB.
_ROLL_CALL_S = 1200


def write_jobset(config: PodConfig, command: PodCommand) -> None:
    manifest, hidden = jobset(config, command), _without_secrets(config, command)
    _warn_of_placement(config.gke)
    if config.dry_run:
        say(yaml.safe_dump(hidden, sort_keys=False))
        return
    path = Path(str(config.jobset)).expanduser()
    try:
        with path.open("w") as file:
            if hidden != manifest and path.is_file():
                # A mounted bucket has no modes.
                with suppress(OSError):
                    path.chmod(0o600)
            yaml.safe_dump(manifest, file, sort_keys=False)
    except OSError as error:
        raise ConfigError(f"jobset={path} cannot be written: {error.strerror}.") from error
    if hidden != manifest:
        warn(
            f"{path} seems to hold a token or password, which all who can read the JobSet will "
            "see. Put it in a Kubernetes Secret, and name that with gke.env_from=NAME."
        )
    if not config.gke.claim:
        warn("Without gke.claim, results and checkpoints are lost with the containers.")
    say(f"Wrote {path}. Start it with: kubectl apply -f {path}")
    if name := config.gke.name:
        say(f"A JobSet cannot be changed. If {name} exists, first: kubectl delete jobset {name}")


def _warn_of_placement(gke: GkeConfig) -> None:
    """A pod that no node fits stays pending, and Kubernetes does not say which key is wrong."""
    if gke.host_chips == 8 and not gke.chips_per_host:
        warn(
            f"{gke.topology} is taken as one node of 8 chips. For two nodes of 4, add "
            "gke.chips_per_host=4."
        )
    if gke.accelerator == "tpu7x" and gke.hosts > 1 and not gke.placement_policy:
        warn("GKE makes a tpu7x slice of several hosts only for pods with gke.placement_policy.")


def _without_secrets(config: PodConfig, command: PodCommand) -> dict[str, Any]:
    """They are hidden first, because a secret whose `$` is doubled is no longer recognised."""
    gke = config.gke.model_copy(update=redact_json(config.gke.model_dump()))
    hidden = config.model_copy(update={"env": redact_json(config.env), "gke": gke})
    return jobset(hidden, replace(command, arguments=redact_json(command.arguments)))


def jobset(config: PodConfig, command: PodCommand) -> dict[str, Any]:
    gke = config.gke
    # GKE mounts a bucket only for a pod that asks for its sidecar. Other volumes do not mind it.
    annotations = ({"gke-gcsfuse/volumes": "true"} if gke.claim else {}) | gke.annotations
    codes = [int(code) for code in _FINAL_EXITS]
    final = {"containerName": _CONTAINER, "operator": "In", "values": codes}
    # GKE tells the pods of an indexed Job the slice's topology, in TPU_WORKER_HOSTNAMES and more.
    one_slice = {
        "completionMode": "Indexed",
        "parallelism": gke.hosts,
        "completions": gke.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": final}]},
        "template": {"metadata": {"annotations": annotations}, "spec": _pod(config, command)},
    }
    # A JobSet's jobs cannot be changed, so another job needs another name.
    metadata: dict[str, Any] = {"name": gke.name or f"harness-{command.id}"}
    if gke.hosts > 1:
        # Such a node pool is one slice, and all hosts must come from the same.
        metadata["annotations"] = {
            "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
        }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            "failurePolicy": {
                "maxRestarts": gke.restarts,
                "rules": [{"action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}],
            },
            "replicatedJobs": [{"name": "slice", "replicas": 1, "template": {"spec": one_slice}}],
        },
    }


def _pod(config: PodConfig, command: PodCommand) -> dict[str, Any]:
    gke = config.gke
    # A container's own /dev/shm holds 64 MB.
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    if gke.claim:
        volumes.append({"name": "shared", "persistentVolumeClaim": {"claimName": gke.claim}})
        mounts.append({"name": "shared", "mountPath": SHARED_MOUNT})
    variables = {"PYTHONUNBUFFERED": "1", "HARNESS_ROLL_CALL_S": str(_ROLL_CALL_S), **config.env}
    labels = {
        "cloud.google.com/gke-tpu-accelerator": gke.accelerator,
        "cloud.google.com/gke-tpu-topology": gke.topology,
    }
    if gke.placement_policy:
        labels["cloud.google.com/placement-policy-name"] = gke.placement_policy
    secrets = [{"secretRef": {"name": name}} for name in gke.env_from]
    container = {
        "name": _CONTAINER,
        "image": gke.image,
        "command": [_literal(config.python or "python3"), "-m", "harness"],
        "args": [_literal(argument) for argument in command.arguments],
        **({} if config.folder == "." else {"workingDir": config.folder}),
        "env": [
            _from_label("JOBSET_UID", "jobset-uid"),
            _from_label("JOBSET_ATTEMPT", "restart-attempt"),
            # Pods keep their names when the file is applied again, and through a restart.
            {"name": "HARNESS_JOB_ID", "value": f"{command.id}-$(JOBSET_UID)-$(JOBSET_ATTEMPT)"},
            {"name": "HARNESS_OWNER", "value": f"{command.id}-$(JOBSET_UID)"},
            *({"name": name, "value": _literal(value)} for name, value in variables.items()),
        ],
        **({"envFrom": secrets} if secrets else {}),
        "resources": {"limits": {"google.com/tpu": gke.host_chips}},
        "volumeMounts": mounts,
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(config.stop_s),
        **({"serviceAccountName": gke.service_account} if gke.service_account else {}),
        "nodeSelector": labels | gke.node_selector,
        "containers": [container],
        "volumes": volumes,
    }


def _from_label(name: str, label: str) -> dict[str, Any]:
    path = f"metadata.labels['jobset.sigs.k8s.io/{label}']"
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME), and reads $$ as one $."""
    return text.replace("$", "$$")
