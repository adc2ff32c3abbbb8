"""Which checkpoints a run may resume from, and whether one is whole and its own."""

import os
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
from harness.errors import ConfigError, HarnessError, InputError
from harness.placement import Placement
from harness.redact import redact_json

# Changing these on resume is allowed, but the run then departs from the unbroken one.
_COURSE = ("lr", "warmup_steps", "decay_start", "decay_steps", "momentum", "weight_decay")


def owner_mark() -> str | None:
    """The file by which a job that a scheduler has restarted knows its own checkpoints."""
    owner = os.environ.get("HARNESS_OWNER")
    return f".owner-{quote(owner, safe='')}" if owner else None


def offered_checkpoints(config: JobConfig, resume: str | None) -> list[Folder]:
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
        if (mark := owner_mark()) and mark in root_of(config).names():
            return saved + offered if resume else saved
        raise ConfigError(
            f"{own} already holds checkpoints. Add train.resume=auto to go on from them, or choose "
            "another folder."
        )
    return offered


def find_damage(checkpoint: Folder, config: JobConfig, placement: Placement) -> str | None:
    """The hosts of a pod each read a share of the files."""
    try:
        manifest = read_manifest(checkpoint)
        if different := config_differences(manifest.identity, identity_of(config), config):
            raise InputError(f"{checkpoint} is from another model: {'; '.join(different)}.")
        for file in manifest.files[placement.host_index :: placement.host_count]:
            read_file(checkpoint, file)
    except Torn as torn:
        return str(torn)
    except OSError as error:
        raise InputError(f"{checkpoint} cannot be read: {error}") from error
    return None


def changed_course(manifest: Manifest, config: JobConfig, placement: Placement) -> list[str]:
    def course(config: dict[str, Any], batch: int) -> dict[str, Any]:
        train = {key: config["train"].get(key) for key in _COURSE} | {"batch_size": batch}
        data = config["recipe"].get("data")
        return {"seed": config["seed"], "train": train, "recipe": {"data": data}}

    batch = config.train.global_batch(placement.devices)
    keys = redact_json(config.model_dump(mode="json"))
    saved = course(manifest.config, manifest.global_batch)
    return config_differences(saved, course(keys, batch), config)
