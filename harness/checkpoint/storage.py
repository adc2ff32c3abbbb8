"""Checkpoint folders, local or at an fsspec URL. Nothing here needs torch."""

import json
import os
import re
import zlib
from contextlib import suppress

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from pydantic import ValidationError

from harness.checkpoint.manifest import FORMAT, MANIFEST, File, Manifest
from harness.config.job import JobConfig
from harness.errors import ConfigError, InputError

_STEP_NAME = re.compile(r"step-(\d+)")


class Torn(Exception):
    """What is wrong with a checkpoint, as a clause."""


class Folder:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or "/"
        try:
            # Other hosts write here too, so a remembered listing would be stale.
            self.fs, self.path = url_to_fs(self.url, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise ConfigError(f"{url} cannot be opened: {error}") from error
        self.local = isinstance(self.fs, LocalFileSystem)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}")

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def names(self) -> list[str]:
        try:
            entries = self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [entry.rstrip("/").rpartition("/")[2] for entry in entries]

    def read(self, name: str) -> bytes:
        with self.fs.open(f"{self.path}/{name}", "rb") as file:
            return file.read()

    def write(self, name: str, data: bytes) -> None:
        self.fs.makedirs(self.path, exist_ok=True)
        with self.fs.open(f"{self.path}/{name}", "wb") as file:
            file.write(data)
            if self.local:  # a pre-empted machine does not write back its page cache
                file.flush()
                os.fsync(file.fileno())

    def remove(self, name: str | None = None) -> None:
        """One file, or else the folder."""
        with suppress(FileNotFoundError):
            if name:
                self.fs.rm_file(f"{self.path}/{name}")
            else:
                self.fs.rm(self.path, recursive=True)


def root_of(config: JobConfig) -> Folder:
    return Folder(config.train.checkpoint_root or config.output)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def steps_in(folder: Folder) -> dict[int, Folder]:
    """Newest first."""
    found = {int(m[1]): m[0] for name in folder.names() if (m := _STEP_NAME.fullmatch(name))}
    return {step: folder / found[step] for step in sorted(found, reverse=True)}


def candidates_in(folder: Folder) -> list[Folder]:
    """The checkpoints, newest first, of a run's folder, of its `checkpoints/`, or of one alone."""
    names = folder.names()
    if MANIFEST in names or any(name.endswith(".safetensors") for name in names):
        return [folder]
    return list(steps_in(folder / "checkpoints" if "checkpoints" in names else folder).values())


def read_manifest(checkpoint: Folder) -> Manifest:
    try:
        fields = json.loads(checkpoint.read(MANIFEST))
        version = fields["format"]
        if version > FORMAT:
            raise InputError(
                f"{checkpoint} has format {version}, and this harness reads up to {FORMAT}. "
                "Upgrade the harness."
            )
        return Manifest.model_validate(fields)
    except FileNotFoundError:
        raise Torn(f"it has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError, ValidationError):
        raise Torn(f"its {MANIFEST} is damaged") from None


def read_file(checkpoint: Folder, file: File) -> bytes:
    try:
        data = checkpoint.read(file.name)
    except FileNotFoundError:
        raise Torn(f"{file.name} is missing") from None
    if len(data) != file.size:
        raise Torn(f"{file.name} has {len(data):,} bytes, not {file.size:,}")
    if zlib.crc32(data) != file.crc32:
        raise Torn(f"{file.name} does not match its checksum")
    return data
