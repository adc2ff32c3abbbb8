"""The supervisor's part, before any worker starts: where to resume, and whether saving can work."""

import secrets
from dataclasses import replace

from harness.checkpoint.choice import changed_course, find_damage, offered_checkpoints, owner_mark
from harness.checkpoint.storage import (
    read_manifest,
    root_of,
)
from harness.console import say, warn
from harness.errors import ConfigError, InputError
from harness.findings import Finding
from harness.job import Job
from harness.launch.setup import Setup
from harness.pod.peers import Peers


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
        candidates = offered_checkpoints(job.config, resume)
        if (mark := owner_mark()) and job.placement.host_index == 0:
            root_of(job.config).write(mark, b"")
    torn: list[str] = []
    for checkpoint in candidates:
        with peers.together():
            damage = find_damage(checkpoint, job.config, job.placement)
        if problem := peers.first_problem(damage):
            warn(f"Skipping the torn checkpoint {checkpoint}: {problem[1]}.")
            torn.append(checkpoint.url)
            continue
        manifest = read_manifest(checkpoint)
        say(f"Resuming from step {manifest.position.step} in {checkpoint}.")
        if changes := changed_course(manifest, job.config, job.placement):
            warn(f"This run departs from the one that saved it: {'; '.join(changes)}.")
        return replace(job, resume=checkpoint.url, torn=tuple(torn))
    if resume not in (None, "auto"):
        raise InputError(f"train.resume={resume} holds no whole checkpoint.")
    if resume and not job.resume:
        say("There is no checkpoint to resume from, so training starts at the beginning.")
    return replace(job, torn=tuple(torn))
