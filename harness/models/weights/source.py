"""Where a model comes from: a folder, or the Hugging Face hub through its cache."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import huggingface_hub as hub

from harness.errors import InputError
from harness.models.weights.config import CONFIG
from harness.models.weights.files import ENTRY_FILES, entry_file, is_index, read_index
from harness.units import format_bytes, plural

TOKENIZER = "tokenizer.json"

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_PATIENCE_S = 10


@dataclass(frozen=True)
class Source:
    # It has config.json. In the hub's cache, its name is the commit.
    folder: Path
    repository: str | None = None

    def to_download(self) -> dict[str, int]:
        """Return the sizes of the files that are not here yet, fetching only an index."""
        if self.repository is None:
            return {}
        size = partial(_size, self.repository, self.folder.name)
        with _explained(self.repository):
            # Weights that are here already win over a better format that is not.
            here = [name for name in ENTRY_FILES if (self.folder / name).is_file()]
            entry = here[0] if here else entry_file(self.repository, lambda n: size(n) is not None)
            weights = set(read_index(self._fetch(entry)).values()) if is_index(entry) else {entry}
            absent = [n for n in (TOKENIZER, *sorted(weights)) if not (self.folder / n).is_file()]
            with ThreadPoolExecutor(8) as pool:
                sizes = dict(zip(absent, pool.map(size, absent), strict=True))
        if lacking := [name for name, found in sizes.items() if found is None]:
            raise InputError(f"{self.repository} has no {lacking[0]}.")
        return {name: found or 0 for name, found in sizes.items()}

    def download(self, say: Callable[[str], None]) -> Path:
        """The hub's client draws a progress bar for each file."""
        if sizes := self.to_download():
            total = f"{plural(len(sizes), 'file')}, {format_bytes(sum(sizes.values()))}"
            say(f"Downloading {self.repository} ({total}) to {self.folder}.")
        for number, (name, size) in enumerate(sizes.items(), 1):
            say(f"  {number} of {len(sizes)}: {name}, {format_bytes(size)}")
            with _explained(str(self.repository)):
                self._fetch(name)
        return self.folder

    def _fetch(self, name: str) -> Path:
        """Download a file at the commit of config.json, so that all are of one version."""
        return Path(hub.hf_hub_download(str(self.repository), name, revision=self.folder.name))


def find_model(name: str, revision: str | None = None) -> Source:
    """Fetches at most config.json. A model that is in the hub's cache needs no network."""
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (never raises)
    if os.path.isdir(folder):  # noqa: PTH112 (never raises)
        if revision:
            raise InputError(f"{name} is a folder, so it has no revision {revision}.")
        return Source(folder.absolute())
    if os.path.exists(folder):  # noqa: PTH110 (never raises)
        raise InputError(f"{name} is a file. Name the folder that has it and {CONFIG}.")
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"There is no folder {name}.")
    with _explained(name):
        config = hub.try_to_load_from_cache(name, CONFIG, revision=revision)
        if not isinstance(config, str):
            # Asked first because it gives up in time, where a download would retry.
            _metadata(name, revision, CONFIG)
            config = hub.hf_hub_download(name, CONFIG, revision=revision)
    return Source(Path(config).parent, name)


def _metadata(repository: str, revision: str | None, name: str) -> hub.HfFileMetadata:
    url = hub.hf_hub_url(repository, name, revision=revision)
    return hub.get_hf_file_metadata(url, timeout=_PATIENCE_S)


@cache
def _size(repository: str, commit: str, name: str) -> int | None:
    """Return the size of a file on the hub, or None if there is no such file."""
    try:
        return _metadata(repository, commit, name).size or 0
    except OSError as error:
        if _status(error) == 404:
            return None
        raise


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, vary by release
        if (status := _status(error)) in (401, 403, 404):
            raise InputError(
                f"{repository} is not a folder, and the hub does not give out such a model or "
                f"revision (HTTP {status}). A private or gated one needs HF_TOKEN."
            ) from error
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{repository} is not a folder, and cannot be fetched from the hub: {reason}"
        ) from error
