"""Other processes, as proc/ shows them. They are reported and never signalled."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from harness.preflight.facts.files import entry, names_in, read

_CHIP_FILE = re.compile(r"/dev/(?:accel|vfio/)\d+(?=$| \(deleted\)$)")


@dataclass(frozen=True)
class Process:
    pid: int
    command: str
    user: str
    is_self: bool = False

    def __str__(self) -> str:
        return f"pid {self.pid} ({self.command}, user {self.user})"


@dataclass(frozen=True)
class Holders:
    files: dict[Process, list[str]]
    # Processes whose open files this user may not list.
    unseen: int = 0


def describe_process(root: Path, pid: int) -> Process:
    folder = root / "proc" / str(pid)
    program, *arguments = read(folder / "cmdline").replace("\0", " ").split() or [""]
    # The program, and an interpreter's script, are enough to know it by. The rest may hold a token.
    arguments = [word for word in arguments if word not in ("-m", "-u")]
    script = list(takewhile(re.compile(r"[\w./][\w./-]*").fullmatch, arguments))[:1]
    if not re.match(r"python|(?:ba|z)?sh$", Path(program).name):
        script = []
    command = " ".join([program, *script]).strip() or read(folder / "comm") or "unknown command"
    owner = entry(folder)
    is_self = root == Path("/") and pid == os.getpid()
    return Process(pid, command[:200], owner.owner if owner else "unknown", is_self)


def find_holders(root: Path) -> Holders | None:
    """None if there is no proc/ to look at."""
    if not entry(root / "proc"):
        return None
    files, unseen = {}, 0
    for pid in sorted(map(int, filter(str.isdecimal, names_in(root / "proc")))):
        try:
            held = _held_files(root / "proc" / str(pid) / "fd")
        except PermissionError:
            unseen += 1
        except OSError:
            continue  # It has ended meanwhile.
        else:
            if held:
                files[describe_process(root, pid)] = held
    return Holders(files, unseen)


def _held_files(descriptors: Path) -> list[str]:
    held = set()
    for descriptor in descriptors.iterdir():
        with suppress(FileNotFoundError):
            held.update(_CHIP_FILE.findall(str(descriptor.readlink())))
    return sorted(held)
