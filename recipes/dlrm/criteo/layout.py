"""The fields of a Criteo row, and which of a file's columns hold them."""

import re
from pathlib import Path

import numpy as np

from harness.errors import InputError
from harness.units import plural

DENSE = [f"I{number}" for number in range(1, 14)]
SPARSE = [f"C{number}" for number in range(1, 27)]
FIELDS = ["label", *DENSE, *SPARSE]
ROW = np.dtype([("label", "u1"), ("dense", "<i4", len(DENSE)), ("sparse", "<u4", len(SPARSE))])

EXPECTED = "A Criteo row has 40 fields: the label, 13 counts (I1-I13) and 26 hashes (C1-C26)."
# How pandas, R, Spark and databases write a missing value. None of them is hexadecimal.
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "NULL", "null", "None", r"\N"]

_LABEL_NAME = re.compile(r"labels?|click(ed)?|target|y")
_DENSE_NAME = re.compile(r"(?:i|int|integer|dense)[ _-]?(?:feature[ _-]?)?(\d{1,2})")
_SPARSE_NAME = re.compile(r"(?:c|cat|categorical|sparse)[ _-]?(?:feature[ _-]?)?(\d{1,2})")
_INDEX_NAME = re.compile(r"|id|index|unnamed: \d+|__index_level_\d+__")


class NoLabels(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} has no label column, like Kaggle's test.txt, so it cannot be trained or "
            f"evaluated on. Use a labelled file such as train.txt. {EXPECTED}"
        )


def columns_by_name(path: Path, header: list[str]) -> list[int]:
    """The column of each of FIELDS. Features with names that are not known go by their order."""
    names = [name.strip().lower() for name in header]
    labels = [column for column, name in enumerate(names) if _LABEL_NAME.fullmatch(name)]
    if len(labels) > 1:
        labels = [column for column in labels if names[column] == "label"] or labels
    if len(labels) > 1:
        found = " and ".join(repr(header[column]) for column in labels)
        raise InputError(f"{path}: columns {found} could each be the label. Keep one of them.")

    if any(_DENSE_NAME.fullmatch(name) for name in names):
        dense = _numbered_columns(path, names, _DENSE_NAME, DENSE)
        sparse = _numbered_columns(path, names, _SPARSE_NAME, SPARSE)
        if not labels:
            raise NoLabels(path)
        return labels + dense + sparse

    others = [
        column
        for column, name in enumerate(names)
        if column not in labels and not _INDEX_NAME.fullmatch(name)
    ]
    if len(labels + others) != len(FIELDS):
        raise InputError(
            f"{path} has {plural(len(header), 'column')}, and they are not named label, I1-I13 and "
            f"C1-C26. Give them those names, or keep just those, in that order. {EXPECTED}"
        )
    return labels + others


def _numbered_columns(
    path: Path, names: list[str], pattern: re.Pattern[str], fields: list[str]
) -> list[int]:
    columns: dict[int, int] = {}
    for column, name in enumerate(names):
        match = pattern.fullmatch(name)
        if match and columns.setdefault(int(match[1]), column) != column:
            raise InputError(f"{path} has two columns for {name!r}. Keep one of them.")
    first = 0 if 0 in columns else 1
    if absent := [field for number, field in enumerate(fields, first) if number not in columns]:
        raise InputError(f"{path} has no column for {', '.join(absent)}. {EXPECTED}")
    return [columns[first + offset] for offset in range(len(fields))]
