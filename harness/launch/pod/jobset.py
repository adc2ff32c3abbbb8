"""The same job as a Kubernetes JobSet for one TPU slice on GKE."""

import math
from pathlib import Path
from typing import Any

import yaml

from harness.console import say, warn
from harness.errors import ConfigError
from harness.launch.pod.config import PodConfig
from harness.launch.pod.job import SHARED_MOUNT, Job
from harness.redact import redact_json


def write_jobset(config: PodConfig, job: Job) -> None:
    manifest = jobset(config, job)
    if config.dry_run:
        say(yaml.safe_dump(_redacted(manifest), sort_keys=False))
        return
    path = Path(str(config.jobset)).expanduser()
    try:
        path.write_text(yaml.safe_dump(manifest, sort_keys=False))
    except OSError as error:
        raise ConfigError(f"jobset={path} cannot be written: {error.strerror}.") from error
    if _redacted(manifest) != manifest:
        warn(f"{path} seems to hold a token or password. Move that to a Kubernetes Secret.")
    if not config.gke.claim:
        warn("Without gke.claim, results and checkpoints are lost with the containers.")
    say(f"Wrote {path}. Start it with: kubectl apply -f {path}")


def _redacted(manifest: dict[str, Any]) -> dict[str, Any]:
    shown = redact_json(manifest)
    pod = shown["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    for variable in pod["containers"][0]["env"]:
        if "value" in variable:
            name = variable["name"]
            variable["value"] = redact_json({name: variable["value"]})[name]
    return shown


def jobset(config: PodConfig, job: Job) -> dict[str, Any]:
    gke = config.gke
    hosts = gke.chips // gke.chips_per_host
    # GKE tells the pods of an indexed Job the slice's topology, in TPU_WORKER_HOSTNAMES and more.
    one_slice = {
        "completionMode": "Indexed",
        "parallelism": hosts,
        "completions": hosts,
        "backoffLimit": 0,
        "template": {"spec": _pod(config, job)},
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": gke.name,
            # A node pool is one slice, and all hosts must come from the same.
            "annotations": {
                "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
            },
        },
        "spec": {
            "failurePolicy": {"maxRestarts": gke.restarts},
            "replicatedJobs": [{"name": "slice", "replicas": 1, "template": {"spec": one_slice}}],
        },
    }


def _pod(config: PodConfig, job: Job) -> dict[str, Any]:
    gke = config.gke
    # A container's own /dev/shm holds 64 MB.
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    if gke.claim:
        volumes.append({"name": "shared", "persistentVolumeClaim": {"claimName": gke.claim}})
        mounts.append({"name": "shared", "mountPath": SHARED_MOUNT})
    container = {
        "name": "harness",
        "image": gke.image,
        "command": [_literal(config.python or "python3"), "-m", "harness"],
        "args": [_literal(argument) for argument in job.arguments],
        **({} if config.folder == "." else {"workingDir": config.folder}),
        "env": [
            _from_label("JOBSET_UID", "jobset-uid"),
            _from_label("JOBSET_ATTEMPT", "restart-attempt"),
            # Pods keep their names when the file is applied again, and through a restart.
            {"name": "HARNESS_JOB_ID", "value": f"{job.id}-$(JOBSET_UID)-$(JOBSET_ATTEMPT)"},
            {"name": "PYTHONUNBUFFERED", "value": "1"},
            *({"name": name, "value": _literal(value)} for name, value in config.env.items()),
        ],
        "resources": {"limits": {"google.com/tpu": gke.chips_per_host}},
        "volumeMounts": mounts,
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(config.stop_s),
        "nodeSelector": {
            "cloud.google.com/gke-tpu-accelerator": gke.accelerator,
            "cloud.google.com/gke-tpu-topology": gke.topology,
        },
        "containers": [container],
        "volumes": volumes,
    }


def _from_label(name: str, label: str) -> dict[str, Any]:
    path = f"metadata.labels['jobset.sigs.k8s.io/{label}']"
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME), and reads $$ as one $."""
    return text.replace("$", "$$")
