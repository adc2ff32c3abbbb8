"""Which checkpoints a run may resume from, and whether one is whole and its own."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness.checkpoint.manifest import MANIFEST, Manifest, config_differences, identity_of
from harness.checkpoint.storage import (
    Folder,
    Torn,
    candidates_in,
    check_contents,
    check_listing,
    read_manifest,
    root_of,
    step_folders,
    steps_in,
)
from harness.config.job import JobConfig
from harness.console import warn
from harness.errors import InputError, OccupiedError
from harness.placement import Placement
from harness.redact import redact_json

# Changing these on resume is allowed, but the run then departs from the unbroken one.
_COURSE = (
    *("lr", "warmup_steps", "decay_start", "decay_steps"),
    *("momentum", "weight_decay", "betas", "eps"),
)

# How other programs' files of weights end.
WEIGHT_FILES = (".pth", ".pt", ".bin", ".safetensors", ".tar")


class TornCheckpoint(InputError):
    """A worker found damage as it read. The supervisor then tries the checkpoint before."""

    kind = "torn"


def owner_mark() -> str | None:
    """The file by which a job that a scheduler has restarted knows its own checkpoints."""
    owner = os.environ.get("HARNESS_OWNER")
    return f".owner-{quote(owner, safe='')}" if owner else None


def offered_checkpoints(config: JobConfig, resume: str | None) -> list[Folder]:
    """The best first."""
    root = root_of(config)
    own = root / "checkpoints"
    if resume == "auto":
        return list(steps_in(own).values())
    offered = candidates_in(Folder(resume)) if resume else []
    # A scheduler repeats the first command, whose checkpoint may be far behind or pruned by now.
    restarted = (mark := owner_mark()) and mark in root.names()
    if restarted and (line := list(steps_in(own).values())):
        return line + [folder for folder in offered if folder not in line]
    if resume and not offered:
        raise InputError(
            f"train.resume={resume} holds no checkpoint. Give a run's folder, its checkpoints/, "
            "or one step's folder."
        )
    # Saving among another run's checkpoints would mix the two, and prune the other's.
    held = {one.folder for one in step_folders(own) if not one.leftover}
    if held and not restarted and not held & set(offered):
        raise OccupiedError(
            f"{own} already holds checkpoints. Add train.resume=auto to go on from them, or choose "
            "another folder."
        )
    return offered


def checkpoint_to_init_from(name: str) -> Folder | None:
    """The newest whole checkpoint at `name`, or None if it holds none of ours."""
    if name.endswith(WEIGHT_FILES) and not Path(name).is_dir():
        return None
    candidates = [one for one in candidates_in(Folder(name)) if MANIFEST in one.names()]
    for checkpoint in candidates:
        try:
            check_listing(checkpoint, read_manifest(checkpoint).files)
            return checkpoint
        except Torn as torn:
            warn(f"Skipping the torn checkpoint {checkpoint}: {torn}.")
    if candidates:
        raise InputError(f"train.init_from={name} holds no whole checkpoint.")
    return None


def find_damage(
    checkpoint: Folder, config: JobConfig, placement: Placement, read_all: bool = False
) -> str | None:
    """Workers check each file as they load it. With `read_all`, each host reads a share now."""
    try:
        manifest = read_manifest(checkpoint)
        if different := config_differences(manifest.identity, identity_of(config), config):
            raise InputError(f"{checkpoint} is from another model: {'; '.join(different)}.")
        share = manifest.files[placement.host_index :: placement.host_count]
        (check_contents if read_all else check_listing)(checkpoint, share)
    except Torn as torn:
        return str(torn)
    return None


def is_finished(manifest: Manifest, config: JobConfig) -> bool:
    """Whether a run from this checkpoint would only evaluate."""
    train, position = config.train, manifest.position
    if manifest.curve and manifest.curve.first_to_reach(train.stop_at):
        return True
    if train.steps:
        return position.step >= train.steps
    return position.batches >= train.epochs * manifest.steps_per_epoch


def changed_course(manifest: Manifest, config: JobConfig, placement: Placement) -> list[str]:
    def course(config: dict[str, Any], batch: int) -> dict[str, Any]:
        keys = [key for key in _COURSE if key in config["train"]]
        train = {key: config["train"][key] for key in keys} | {"batch_size": batch}
        data = config["recipe"].get("data")
        return {"seed": config["seed"], "train": train, "recipe": {"data": data}}

    batch = config.train.global_batch(placement.devices)
    keys = redact_json(config.model_dump(mode="json"))
    saved = course(manifest.config, manifest.global_batch)
    return config_differences(saved, course(keys, batch), config)
