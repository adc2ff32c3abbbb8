"""Streams the rows of a text or Parquet file, a few megabytes at a time."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as parquet
from numpy.typing import NDArray

from harness.errors import InputError
from harness.units import plural
from recipes.dlrm.criteo import source
from recipes.dlrm.criteo.layout import EXPECTED, FIELDS, MISSING, columns_by_name
from recipes.dlrm.criteo.values import BadValue, to_rows

CHUNK_CHARACTERS = 4 << 20
PARQUET_BATCH_ROWS = 16_384


def read_rows(path: Path) -> Iterator[NDArray[np.void]]:
    with source.reading(path):
        yield from _parquet_rows(path) if source.is_parquet(path) else _text_rows(path)


def _parquet_rows(path: Path) -> Iterator[NDArray[np.void]]:
    done = 0
    try:
        # Without a buffer size, Arrow reads a whole row group, which may be the whole file.
        with parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            header = file.schema_arrow.names
            names = [header[column] for column in columns_by_name(path, header)]
            for batch in file.iter_batches(PARQUET_BATCH_ROWS, columns=names, use_threads=False):
                yield to_rows([pa.chunked_array([batch[name]]) for name in names])
                done += len(batch)
    except BadValue as bad:
        raise InputError(f"{path}, row {done + bad.row + 1}, {bad}") from None
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{path} cannot be read as Parquet with a number or string in each field ({error}). "
            "If it is incomplete, download or copy it again."
        ) from error


def _text_rows(path: Path) -> Iterator[NDArray[np.void]]:
    # The file is cut into lines here, since Arrow's own streaming reader knows no line numbers.
    layout = source.text_layout(path)
    if layout is None:
        return
    with source.open_text(path) as file:
        for _ in range(layout.lines_before_rows):
            file.readline()
        first_line = layout.lines_before_rows + 1
        while text := file.read(CHUNK_CHARACTERS):
            text += file.readline(source.LONGEST_LINE + 1)
            # Files joined with cat repeat their byte order marks and headers.
            lines = text.replace("\ufeff", "").removesuffix("\n").split("\n")
            numbered = {
                number: line
                for number, line in enumerate(lines, first_line)
                if line.lstrip(source.BLANK) and line != layout.header
            }
            if max(map(len, lines)) > source.LONGEST_LINE:
                raise source.line_too_long(path, first_line + lines.index(max(lines, key=len)))
            if numbered:
                yield _parse_lines(path, numbered, layout)
            first_line += len(lines)


def _parse_lines(path: Path, lines: dict[int, str], layout: source.TextLayout) -> NDArray[np.void]:
    names = [str(column) for column in range(layout.width)]
    text = "\n".join([*lines.values(), ""]).encode()
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(text),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
            arrow_csv.ParseOptions(delimiter=layout.separator),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=MISSING,
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        raise _misshapen_line(path, lines, layout) from None
    if len(table) != len(lines):  # An open quote swallows the lines after it.
        raise _misshapen_line(path, lines, layout)
    try:
        return to_rows([table[column] for column in layout.columns])
    except BadValue as bad:
        raise InputError(f"{path}, line {list(lines)[bad.row]}, {bad}") from None


def _misshapen_line(path: Path, lines: dict[int, str], layout: source.TextLayout) -> InputError:
    def name(column: int) -> str:
        known = column in layout.columns
        return FIELDS[layout.columns.index(column)] if known else str(column + 1)

    for number, line in lines.items():
        # The line break ends up inside a field only if that field's quote is still open.
        cells = next(csv.reader([line + "\n"], delimiter=layout.separator))
        if cells[-1].endswith("\n"):
            return InputError(
                f"{path}, line {number}, field {name(len(cells) - 1)}: a quote is not closed. "
                "Close it on the same line, or remove it."
            )
        if len(cells) != layout.width:
            short = len(cells) < layout.width
            where = f"ends at field {name(len(cells) - 1)}" if short else "has too many"
            return InputError(
                f"{path}, line {number}: {plural(len(cells), 'field')} where {layout.width} are "
                f"expected; the row {where}. Mend or remove the line. {EXPECTED}"
            )
    raise AssertionError(f"Arrow refused well-formed lines of {path} from line {min(lines)}")
