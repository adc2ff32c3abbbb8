"""Which images a folder holds, and their labels. Opens none of them, and imports no Pillow."""

import hashlib
import os
from array import array
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".tif", ".tiff", ".webp"),
)
TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation")
TEST_NAMES = ("test", "testing")
HELD_OUT_SHARE = 0.2
_IGNORED = ("__MACOSX", "@eaDir", "lost+found")
_LAYOUT = (
    "Put the images in one folder for each class: train/CLASS/1.jpg and val/CLASS/2.jpg, "
    "or just CLASS/1.jpg."
)


class ImageList:
    """Paths and labels in flat arrays: for ImageNet, a third of the memory of a list of strings."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.labels = array("i")
        self._names = bytearray()
        self._ends = array("q", [0])

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, names: list[str], class_name: str, label: int) -> None:
        for name in names:
            self._names += os.fsencode(f"{class_name}/{name}")
            self._ends.append(len(self._names))
            self.labels.append(label)

    def path(self, number: int) -> Path:
        name = self._names[self._ends[number] : self._ends[number + 1]]
        return self.folder / os.fsdecode(bytes(name))


@dataclass(frozen=True)
class ImageIndex:
    classes: list[str]  # Sorted, as in torchvision. A label is a place in this list.
    train: ImageList
    held_out: ImageList


@dataclass(frozen=True)
class _Layout:
    train: Path
    classes: list[str]
    held_out: Path | None = None
    held_out_classes: Collection[str] = ()


def find_classes(path: str) -> list[str]:
    """Check the layout and return the classes, looking at few images of each."""
    with _reading(path):
        layout = _layout(path)
        if layout.held_out is None and not any(
            len(list(_images_in(layout.train / name))) > 1 for name in layout.classes
        ):
            raise _nothing_to_hold_out(layout.train)
    return layout.classes


def list_images(path: str) -> ImageIndex:
    with _reading(path):
        layout = _layout(path)
        train, held_out = ImageList(layout.train), ImageList(layout.held_out or layout.train)
        for label, class_name in enumerate(layout.classes):
            names = sorted(_images_in(layout.train / class_name))
            if layout.held_out is None:
                names, kept_back = _split(names)
                held_out.add(kept_back, class_name, label)
            elif class_name in layout.held_out_classes:
                held_out.add(sorted(_images_in(layout.held_out / class_name)), class_name, label)
            train.add(names, class_name, label)
    if not held_out:
        raise _nothing_to_hold_out(layout.train)
    return ImageIndex(layout.classes, train, held_out)


def _split(names: list[str]) -> tuple[list[str], list[str]]:
    """Hold out by a hash of the name, which no host or seed changes, and a new file little."""
    count = max(round(len(names) * HELD_OUT_SHARE), 1) if len(names) > 1 else 0
    ranked = sorted(names, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    return sorted(ranked[count:]), sorted(ranked[:count])


def _nothing_to_hold_out(folder: Path) -> InputError:
    return InputError(
        f"{folder} has one image of each class, which leaves none to evaluate on. Add more images."
    )


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. "
            "Check recipe.data.path and the folder's permissions."
        ) from error


def _layout(path: str) -> _Layout:
    root = _root(path)
    folders = {name.lower(): root / name for name in _subfolders(root)}
    train = next((folders[name] for name in TRAIN_NAMES if name in folders), root)
    if train == root and folders and set(folders) <= {*VALIDATION_NAMES, *TEST_NAMES}:
        raise InputError(f"{root} has no train folder. {_LAYOUT}")
    classes = _classes_in(train)
    if not classes:
        raise InputError(f"{train} has no class folders with images in them. {_LAYOUT}")
    if len(classes) == 1:
        raise InputError(
            f"{train} has only one class folder, {classes[0]!r}. If the classes are inside that "
            f"folder, set recipe.data.path to it. {_LAYOUT}"
        )
    if train == root:
        return _Layout(train, classes)

    for name in (name for name in VALIDATION_NAMES + TEST_NAMES if name in folders):
        found = _classes_in(folders[name])
        if name in TEST_NAMES and not set(found) & set(classes):
            continue  # A competition's test images have no labels.
        if not found:
            raise InputError(
                f"{folders[name]} has no class folders with images in them. Sort its images into "
                f"folders named as in {train.name}, or move it away to hold out a fifth of those."
            )
        if unknown := sorted(set(found) - set(classes)):
            raise InputError(
                f"{folders[name]} has classes that {train} lacks: "
                f"{', '.join(map(repr, unknown[:5]))}. Name the class folders alike in both."
            )
        return _Layout(train, classes, folders[name], found)
    return _Layout(train, classes)


def _root(path: str) -> Path:
    if not path.strip() or "://" in path:
        raise InputError(
            f"recipe.data.path is {path!r}, and images are read from a local folder. "
            "Copy them to a disk, or mount the bucket, and give that path."
        )
    # Path.expanduser raises for an unknown user.
    root = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
    if root.is_file():
        raise InputError(
            f"{root} is a file, not a folder. Unpack it if it is an archive. {_LAYOUT}"
        )
    return root


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name in _IGNORED


def _subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(each.name for each in entries if not _is_ignored(each.name) and each.is_dir())


def _classes_in(folder: Path) -> list[str]:
    return [name for name in _subfolders(folder) if any(_images_in(folder / name))]


def _images_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield relative names at any depth, in no order, following links but not cycles."""
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_ignored(entry.name):
                continue
            if entry.is_dir():
                inside = _images_in(folder / entry.name, (*above, real))
                yield from (f"{entry.name}/{name}" for name in inside)
            elif entry.name.lower().endswith(SUFFIXES):
                yield entry.name
