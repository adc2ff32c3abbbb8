"""The supervisor's part, before any worker starts: where to resume, and whether saving can work."""

import os
import secrets
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from harness.checkpoint.manifest import Manifest, config_differences, identity_of
from harness.checkpoint.storage import (
    Folder,
    Torn,
    candidates_in,
    read_file,
    read_manifest,
    root_of,
    steps_in,
)
from harness.config.job import JobConfig
from harness.console import say, warn
from harness.errors import ConfigError, HarnessError, InputError
from harness.findings import Finding
from harness.job import Job
from harness.launch.setup import Setup
from harness.pod.peers import Peers
from harness.redact import redact_json

# Changing these on resume is allowed, but the run then departs from the unbroken one.
_COURSE = ("lr", "warmup_steps", "decay_start", "decay_steps", "momentum", "weight_decay")


def check_storage(setup: Setup) -> bool:
    """Whether a save could work: host 0 leaves a mark, and every host must see it."""
    config, peers, placement = setup.config, setup.peers, setup.placement
    if placement.host_count == 1 and not config.train.checkpoint_root:
        return True
    mark = peers.share("storage-mark", f".shared-{secrets.token_hex(8)}")
    with peers.together():
        root = root_of(config)
        if placement.host_index == 0:
            try:
                root.write(mark, b"")
            except Exception as error:  # each fsspec backend has errors of its own
                raise ConfigError(f"Checkpoints cannot be written to {root}: {error}") from error
    blind = peers.first_problem(None if root.fs.exists(f"{root.path}/{mark}") else str(root))
    if placement.host_index == 0:
        root.remove(mark)
    needed = config.train.checkpoint_every or config.train.resume
    finding = Finding("resources.shared_storage", "ok", f"every host sees {root}")
    if blind:
        finding = Finding(
            finding.id,
            "fail" if needed else "skip",
            f"{blind[0]} does not see what host 0 writes to {blind[1]}",
            "Each host writes its own rows, so a checkpoint is whole only on shared storage.",
            "set train.checkpoint_root to a gs:// URL, or to a folder that all hosts mount",
        )
    if failure := setup.add([finding]):
        raise failure
    return not blind


def plan_resume(job: Job, resume: str | None, peers: Peers) -> Job:
    """The job, starting from the newest whole checkpoint that `resume` offers."""
    with peers.together():
        candidates = _candidates(job.config, resume)
        if (mark := _owner_mark()) and job.placement.host_index == 0:
            root_of(job.config).write(mark, b"")
    torn: list[str] = []
    for checkpoint in candidates:
        with peers.together():
            damage = _find_damage(checkpoint, job)
        if problem := peers.first_problem(damage):
            warn(f"Passing over the torn checkpoint {checkpoint}: {problem[1]}.")
            torn.append(checkpoint.url)
            continue
        manifest = read_manifest(checkpoint)
        say(f"Resuming from step {manifest.position.step} in {checkpoint}.")
        if changes := _changed_course(manifest, job):
            warn(f"This run departs from the one that saved it: {'; '.join(changes)}.")
        return replace(job, resume=checkpoint.url, torn=tuple(torn))
    if resume not in (None, "auto"):
        raise InputError(f"train.resume={resume} holds no whole checkpoint.")
    if resume and not job.resume:
        say("There is no checkpoint to resume from, so training starts at the beginning.")
    return replace(job, torn=tuple(torn))


def _owner_mark() -> str | None:
    """The file by which a job that a scheduler has restarted knows its own checkpoints."""
    owner = os.environ.get("HARNESS_OWNER")
    return f".owner-{quote(owner, safe='')}" if owner else None


def _candidates(config: JobConfig, resume: str | None) -> list[Folder]:
    own = root_of(config) / "checkpoints"
    try:
        saved = list(steps_in(own).values())
        offered = saved if resume in (None, "auto") else candidates_in(Folder(str(resume)))
    except HarnessError:
        raise
    except Exception as error:  # each fsspec backend has errors of its own
        raise InputError(f"The checkpoints cannot be listed: {error}") from error
    if resume not in (None, "auto") and not offered:
        raise InputError(
            f"train.resume={resume} holds no checkpoint. Give a run's folder, its checkpoints/, "
            "or one step's folder."
        )
    # Saving among another run's checkpoints would mix the two, and prune the other's.
    if saved and not (resume and {c.path for c in saved} & {c.path for c in offered}):
        if (mark := _owner_mark()) and mark in root_of(config).names():
            return saved + offered if resume else saved
        raise ConfigError(
            f"{own} already holds checkpoints. Add train.resume=auto to go on from them, or choose "
            "another folder."
        )
    return offered


def _find_damage(checkpoint: Folder, job: Job) -> str | None:
    """The hosts of a pod each read a share of the files."""
    try:
        manifest = read_manifest(checkpoint)
        if different := config_differences(manifest.identity, identity_of(job.config), job.config):
            raise InputError(f"{checkpoint} is from another model: {'; '.join(different)}.")
        for file in manifest.files[job.placement.host_index :: job.placement.host_count]:
            read_file(checkpoint, file)
    except Torn as torn:
        return str(torn)
    except OSError as error:
        raise InputError(f"{checkpoint} cannot be read: {error}") from error
    return None


def _changed_course(manifest: Manifest, job: Job) -> list[str]:
    def course(config: dict[str, Any], batch: int) -> dict[str, Any]:
        train = {key: config["train"].get(key) for key in _COURSE} | {"batch_size": batch}
        data = config["recipe"].get("data")
        return {"seed": config["seed"], "train": train, "recipe": {"data": data}}

    config = redact_json(job.config.model_dump(mode="json"))
    batch = job.config.train.global_batch(job.placement.devices)
    saved = course(manifest.config, manifest.global_batch)
    return config_differences(saved, course(config, batch), job.config)
