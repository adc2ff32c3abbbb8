"""Any order of saves, faults, kills, rollbacks and restarts keeps one line of checkpoints."""

import errno
import os
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from harness.checkpoint.storage import Folder, check_contents, read_manifest, step_folders
from harness.errors import HarnessError
from harness.launch.resume import plan_resume
from harness.training import state
from harness.training.restore import Checkpoint
from tests.bucket import Refusal
from tests.checkpoint.trainer import PEERS, Trainer, plan

pytestmark = pytest.mark.slow

KEEP = 2
# Which storage call goes wrong, and how. After a kill no later call has any effect.
FAULTS = st.none() | st.tuples(st.integers(0, 30), st.sampled_from(["refused", "lost", "kill"]))


class Faults:
    def __init__(self):
        self.fault, self.calls = None, count()

    @contextmanager
    def armed(self, fault):
        self.fault, self.calls = fault, count()
        try:
            yield
        finally:
            self.fault = None

    def next_call(self):
        if not self.fault:
            return None
        (at, how), number = self.fault, next(self.calls)
        return how if number == at or (how == "kill" and number > at) else None


def break_bucket(bucket, faults):
    def rule(verb, key):
        how = faults.next_call()
        return how and Refusal(400 if how == "lost" else 403, done=how == "lost")

    bucket.rule = rule


def break_disk(monkeypatch, faults, renames_folders):
    def breaking(name, real):
        def call(*arguments, **options):
            how = faults.next_call()
            if name == "rename" and not renames_folders and Path(arguments[0]).is_dir():
                raise OSError(errno.EMFILE, "Too many open files")  # as Cloud Storage FUSE says
            if not how:
                return real(*arguments, **options)
            if how == "lost" and name != "scandir":
                real(*arguments, **options)
            raise OSError(errno.ENOSPC, "No space left on device")

        return call

    for name in ("rename", "unlink", "remove", "rmdir", "mkdir", "fsync", "scandir"):
        monkeypatch.setattr(os, name, breaking(name, getattr(os, name)))
    real_open = Path.open

    def open_file(path, *arguments, **options):
        if faults.next_call():
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_file)


class LifeCycle(RuleBasedStateMachine):
    """The model is `line`: the value of each save that the weights descend from, oldest first."""

    def __init__(self, root, faults):
        super().__init__()
        self.root, self.faults, self.values = root, faults, count(1)
        self.line, self.abandoned = [], set()
        self.job = self.trainer = None

    def stored(self):
        """Each committed checkpoint by its value. All must be whole."""
        found = {}
        for one in step_folders(Folder(self.root) / "checkpoints"):
            if one.committed:
                check_contents(one.folder, read_manifest(one.folder).files)
                found[Checkpoint(one.folder).whole()["a"][0].item()] = one
        return found

    def begin(self, job):
        self.job, self.trainer = job, Trainer(job)
        assert self.trainer.value == (self.line[-1] if self.line else 0)

    @rule(steps=st.integers(1, 3), fault=FAULTS)
    def train(self, steps, fault):
        if not self.trainer:
            self.resume()
        for _ in range(steps - 1):
            self.save(None)
        self.save(fault)

    def save(self, fault):
        value, saved = next(self.values), False
        with self.faults.armed(fault), suppress(HarnessError):
            saved = bool(self.trainer.step_and_save(value))
        assert saved or fault
        # A save that reported a failure may have been committed all the same.
        if saved or value in self.stored():
            self.line.append(value)
        if not saved or (fault and fault[1] == "kill"):
            self.trainer = None
        if not fault:
            on_line = [v for v, one in self.stored().items() if not one.abandoned]
            assert len(on_line) <= KEEP

    @rule()
    def resume(self):
        self.begin(plan(self.root, "auto", checkpoint_keep=KEEP))

    @rule()
    def restart(self):
        if self.job:
            self.begin(plan_resume(self.job, "auto", PEERS))

    @rule(which=st.integers(0, 9), fault=FAULTS)
    def roll_back(self, which, fault):
        if not (before := self.stored()):
            return
        self.line = [value for value in self.line if value in before]
        value = sorted(before)[which % len(before)]
        self.job = self.trainer = job = None
        with self.faults.armed(fault), suppress(HarnessError):
            job = plan(self.root, before[value].folder.url, checkpoint_keep=KEEP)
        assert job or fault
        after = self.stored()
        assert after.keys() == before.keys()
        self.abandoned = {v for v, one in after.items() if one.abandoned}
        if not job:
            # One that was cut short has happened or has not. The next start settles the line.
            head = Trainer(plan(self.root, "auto")).value
            assert head in (value, self.line[-1])
            self.line = [head]
            return
        earlier = self.line[: self.line.index(value)] if value in self.line else []
        assert self.abandoned >= set(self.line) - {*earlier, value}
        self.line = [*earlier, value]
        self.begin(job)

    @invariant()
    def the_newest_of_the_line_is_chosen_and_nothing_is_harmed(self):
        stored = self.stored()
        assert stored.keys() >= {*self.line[-KEEP:], *self.abandoned}
        on_line = [value for value, one in stored.items() if not one.abandoned]
        assert on_line[:1] == self.line[-1:]


@pytest.mark.parametrize("store", ["folder", "mounted bucket", "bucket"])
def test_life_cycle(store, tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(state, "PIECE_BYTES", 24)
    faults, runs = Faults(), count()
    if store == "bucket":
        break_bucket(bucket, faults)
    else:
        break_disk(monkeypatch, faults, renames_folders=store == "folder")
    base = "gs://bucket" if store == "bucket" else tmp_path
    # Threads decide which call a fault hits, so a failure could not be shrunk reliably.
    run_state_machine_as_test(
        lambda: LifeCycle(f"{base}/run[{next(runs)}]", faults),
        settings=settings(
            max_examples=15,
            phases=[Phase.generate],
            stateful_step_count=10,
            suppress_health_check=list(HealthCheck),
        ),
    )
