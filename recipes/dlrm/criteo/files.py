"""From what the user typed to the list of data files."""

import glob
import os
import re
from pathlib import Path

from harness.errors import InputError
from recipes.dlrm.criteo.source import NoLabels, is_parquet, reading, text_layout

# What lies beside data. Any other file is read, so that no rows are left out without a word.
_NOT_DATA = re.compile(
    r"[._~].*|.*~|(readme|licen[cs]e|notice|notes|sources|changelog|md5sum|sha\d+sum|checksum).*"
    r"|.*submission.*|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|pdf|html|json|ya?ml|py|ipynb|sh|log|bak|crc|md5|sha\d+|np[yz]|zip|tar|tgz|tar\.gz)",
    re.IGNORECASE,
)


def find_files(paths: list[str]) -> list[Path]:
    """List the data files that each file, glob or folder stands for, in order and once each."""
    if not paths:
        raise InputError("recipe.data.path is an empty list. Name a file, a folder or a glob.")
    files: dict[Path, Path] = {}
    for typed in paths:
        with reading(Path(typed)):
            found = _expand(typed)
        for path in found:
            _check_readable(path)
            files.setdefault(path.resolve(), path.absolute())
    return list(files.values())


def _expand(typed: str) -> list[Path]:
    if not typed.strip():
        raise InputError("recipe.data.path is empty. Name a file, a folder or a glob.")
    if "://" in typed:
        raise InputError(
            f"{typed} is a URL, and Criteo data is read from local files. "
            "Copy it to a disk, or mount the bucket, and give that path."
        )
    # Path.expanduser raises for an unknown user, and Path.glob takes no absolute pattern.
    expanded = os.path.expanduser(typed)  # noqa: PTH111
    path = Path(expanded)
    if path.is_dir():
        found = _data_among(list(path.iterdir()))
    elif path.exists():
        return [path]
    elif matches := glob.glob(expanded, recursive=True):  # noqa: PTH207
        found = _data_among([Path(match) for match in matches])
    else:
        problem = "No file matches" if glob.has_magic(typed) else "There is no file or folder"
        raise InputError(f"{problem} {path.absolute()}. Check recipe.data.path.")
    if not found:
        raise InputError(
            f"{path.absolute()} holds no Criteo data files. Unpack any archive first, and reach "
            "files in subfolders with a glob such as 'folder/*/*.parquet'."
        )
    return found


def _data_among(entries: list[Path]) -> list[Path]:
    files = {path for path in entries if not _NOT_DATA.fullmatch(path.name) and not path.is_dir()}
    # day_0.gz beside day_0 is the same rows again.
    files -= {path for path in files if path.suffix == ".gz" and path.with_suffix("") in files}
    if any(_is_named(path, "train") for path in files):
        files -= {path for path in files if _is_named(path, "test") and _has_no_labels(path)}
    # The last rows are the ones held out, so test and validation files go after the others.
    return sorted(files, key=lambda path: (_is_named(path, "test", "val"), _natural_key(path)))


def _is_named(path: Path, *prefixes: str) -> bool:
    return path.name.lower().startswith(prefixes)


def _natural_key(path: Path) -> tuple[list[str | int], Path]:
    parts = re.split(r"(\d+)", str(path).lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path


def _has_no_labels(path: Path) -> bool:
    try:
        _check_readable(path)
    except NoLabels:
        return True
    return False


def _check_readable(path: Path) -> None:
    with reading(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the data to a file first.")
        if not is_parquet(path):
            text_layout(path)
