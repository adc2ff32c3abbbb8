"""Generated click logs, and a plain-Python reading of them to check the parser against."""

import random

import pytest

from harness.errors import InputError
from recipes.dlrm import criteo

HEADER = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def make_cells(count, seed=0):
    draw = random.Random(seed)

    def or_empty(text):
        return "" if draw.random() < 0.2 else text

    return [
        [str(draw.randrange(2))]
        + [or_empty(str(draw.randint(-2, 10 ** draw.randrange(8)))) for _ in range(13)]
        + [or_empty(f"{draw.getrandbits(32):08x}") for _ in range(26)]
        for _ in range(count)
    ]


def as_text(cells, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in cells)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def reference(cells):
    return [
        [int(float(cell or 0)) for cell in row[:14]] + [int(cell or "0", 16) for cell in row[14:]]
        for row in cells
    ]


def as_lists(rows):
    fields = (rows[name].tolist() for name in ("label", "dense", "sparse"))
    return [[label, *dense, *sparse] for label, dense, sparse in zip(*fields, strict=True)]


def parsed(*paths, say=print):
    return criteo.ParsedClicks(criteo.parse(criteo.find_files([*map(str, paths)]), say))


def load(*paths, say=print):
    clicks = parsed(*paths, say=say)
    return as_lists(clicks.read(0, len(clicks)))


def refusal(*paths):
    with pytest.raises(InputError) as caught:
        load(*paths)
    return caught.value.message
