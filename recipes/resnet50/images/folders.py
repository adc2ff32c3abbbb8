"""The folders and files under a folder, without what systems and archivers leave there."""

import os
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp"),
)
_IGNORED = ("__MACOSX", "@eaDir", "lost+found")


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (e for e in entries if not e.name.startswith(".") and e.name not in _IGNORED)


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in _entries(folder) if entry.is_dir())


def folders_with_images(folder: Path) -> list[str]:
    return [name for name in subfolders(folder) if any(images_in(folder / name))]


def count_loose_images(folder: Path) -> int:
    return sum(is_image(entry.name) and not entry.is_dir() for entry in _entries(folder))


def images_in(folder: Path) -> Iterator[str]:
    return filter(is_image, files_in(folder))


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield relative names at any depth, in no order, following links but not cycles."""
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):
        return
    for entry in _entries(folder):
        if entry.is_dir():
            inside = files_in(folder / entry.name, (*above, real))
            yield from (f"{entry.name}/{name}" for name in inside)
        else:
            yield entry.name
