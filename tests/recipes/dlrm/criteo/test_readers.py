import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import InputError
from recipes.dlrm.criteo import readers
from tests.recipes.dlrm.criteo.clicks import (
    HEADER,
    as_lists,
    as_text,
    load,
    make_cells,
    reference,
    refusal,
    write,
)
from tests.support import CRITEO, needs_criteo

CELLS = make_cells(150)
ROWS = reference(CELLS)
TSV = as_text(CELLS)
CSV = as_text([HEADER, *CELLS], ",")
INDEXED = [[str(number), *row] for number, row in enumerate(CELLS)]


def respelled(number=str, category=str):
    return [[*map(number, row[:14]), *map(category, row[14:])] for row in CELLS]


def under(header):
    return as_text([header, *CELLS], ",")


SAVED_AS = {
    "original": TSV,
    "header": CSV,
    "gzip": gzip.compress(TSV.encode()),
    "joined gzip": gzip.compress(TSV[:999].encode()) + gzip.compress(TSV[999:].encode()),
    "crlf": TSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "bom": "\ufeff" + TSV,
    "bom and header": "\ufeff" + CSV,
    "no final newline": TSV[:-1],
    "blank lines": "\n \n" + CSV.replace("\n", "\n\n") + "," * 39 + "\n",
    "a chunk of blank lines": TSV + "\n" * 30_000,
    "title": "Clicks, week 1\n\n" + CSV,
    "joined files": "\ufeff".join(as_text([HEADER, *part], ",") for part in (CELLS[:9], CELLS[9:])),
    "semicolons": as_text(CELLS, ";"),
    "bars": as_text([HEADER, *CELLS], "|"),
    "spaces": as_text(CELLS, " "),
    "padded": as_text([HEADER, *CELLS], " , "),
    "trailing separator": TSV.replace("\n", "\t\n"),
    "quoted": as_text([[f'"{cell}"' for cell in row] for row in [HEADER, *CELLS]], ","),
    "floats": as_text(respelled(number=lambda cell: cell and cell + ".0")),
    "exponents": as_text(respelled(number=lambda cell: cell and f"{int(cell):.18e}")),
    "decimal commas": as_text(respelled(number=lambda cell: cell and cell + ",0"), ";"),
    "words for missing": as_text(respelled(lambda cell: cell or "NaN", lambda cell: cell or "NA")),
    "booleans": as_text([[str(row[0] == "1"), *row[1:]] for row in CELLS]),
    "upper case": CSV.upper(),
    "lower case": CSV.lower(),
    "0x and no leading zeros": as_text(respelled(category=lambda cell: hex(int(cell or "0", 16)))),
    "id column": as_text([["Id", *HEADER], *INDEXED], ","),
    "id column without header": as_text(INDEXED),
    "pandas index": as_text([["", *HEADER], *INDEXED], ","),
    "pandas numbered columns": as_text([["", *map(str, range(40))], *INDEXED], ","),
    "reordered": as_text([row[::-1] for row in [HEADER, *CELLS]], ","),
    "other column": as_text([[*HEADER, "note"], *([*row, '"é, b"'] for row in CELLS)], ","),
    "torchrec names": under(
        ["label", *(f"int_{n}" for n in range(13)), *(f"cat_{n}" for n in range(26))]
    ),
    "spark names": under([f"_c{n}" for n in range(40)]),
}


@pytest.fixture(params=[readers.CHUNK_CHARACTERS, 9000], ids=["one chunk", "many chunks"])
def any_chunking(request, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_CHARACTERS", request.param)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, any_chunking, form):
    assert load(write(tmp_path / "clicks", SAVED_AS[form])) == ROWS


def test_the_limits_of_each_field_are_kept_exactly(tmp_path):
    row = ["1", "-2147483648", "2147483647", *[""] * 11, "ffffffff", "1e100000", *[""] * 24]
    expected = [1, -(2**31), 2**31 - 1, *[0] * 11, 2**32 - 1, 0x1E100000, *[0] * 24]
    assert load(write(tmp_path / "one.tsv", as_text([row]))) == [expected]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("label", "2"),
        ("label", ""),
        ("I1", "many"),
        ("I5", "0.25"),
        ("I5", "1,000"),
        ("I13", "2147483648"),
        ("I13", "inf"),
        ("C1", "68fd1e6g"),
        ("C2", "68fd1e640"),
        ("C2", "éééé"),
        ("C26", "1.23E+71"),
        ("C26", '"68fd1e64'),
    ],
)
@pytest.mark.parametrize("row", [0, 140])
def test_a_bad_value_is_named_by_file_line_and_field(tmp_path, any_chunking, row, field, value):
    cells = [list(each) for each in CELLS]
    cells[row][HEADER.index(field)] = value
    path = write(tmp_path / "day_0", as_text(cells).replace("\n", "\r\n\r\n"))
    assert refusal(path).startswith(f"{path}, line {2 * row + 1}, field {field}: ")


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (CELLS[0][:20], "20 fields where 40 are expected; the row ends at field C6"),
        ([*CELLS[0], "1"], "41 fields where 40 are expected"),
    ],
)
@pytest.mark.parametrize("row", [0, 150])
def test_a_row_of_the_wrong_length_is_named(tmp_path, any_chunking, row, broken, words):
    text = "Title\n\n" + as_text([HEADER, *CELLS[:row], broken, *CELLS[row:]], ",")
    assert f"line {row + 4}: {words}" in refusal(
        write(tmp_path / "a", gzip.compress(text.encode()))
    )


def test_an_open_quote_in_an_unused_column_does_not_swallow_rows(tmp_path):
    cells = [[*HEADER, "note"], [*CELLS[0], '"open'], *([*row, "x"] for row in CELLS)]
    assert "line 2, field 41: a quote" in refusal(write(tmp_path / "a", as_text(cells)))


UNUSABLE = {
    "There are no rows": as_text([HEADER]),
    "no rows in": "",
    "has no label column": as_text([row[1:] for row in CELLS]),
    "no label column, like": as_text([row[1:] for row in [HEADER, *CELLS]]),
    "no column for C3": CSV.replace("C3,", "C33,", 1),
    "two columns for 'i1'": CSV.replace("I2,", "I1,", 1),
    "line 1: 3 fields": "1,2,3\n4,5,6\n",
    "not UTF-8 text": TSV.encode("utf-16"),
    "incomplete gzip": gzip.compress(TSV.encode() * 9)[:-200],
    "cannot be read as Parquet": b"PAR1 and no more",
    "line 1: longer than": "1," * 100_000,
    "line 151: longer than": TSV + "1" * 200_000,
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, any_chunking, cause):
    message = refusal(write(tmp_path / "clicks", UNUSABLE[cause]))
    assert cause in message
    assert str(tmp_path / "clicks") in message


@given(st.integers(0, 2000), st.integers(0, 3), st.text('\t\n\r",. x0\0é\ufeff', max_size=3))
def test_damage_is_reported_or_leaves_the_other_rows_alone(tmp_path_factory, at, cut, inserted):
    text = as_text(CELLS[:12])
    path = write(
        tmp_path_factory.getbasetemp() / "damaged", text[:at] + inserted + text[at + cut :]
    )
    try:
        rows = as_lists(np.concatenate(list(readers.read_rows(path))))
    except InputError as error:
        assert str(path) in error.message
    else:
        assert sum(row != clean for row, clean in zip(rows, ROWS[:12], strict=True)) <= 1


def parquet_columns(count_type, to_hash):
    columns = list(zip(*CELLS, strict=True))
    counts = [pa.array([int(cell) if cell else None for cell in each]) for each in columns[:14]]
    arrays = [each.cast(count_type) for each in counts]
    arrays += [to_hash([cell or None for cell in each]) for each in columns[14:]]
    return dict(zip(HEADER, arrays, strict=True))


def signed(cells):
    return np.array([int(cell or "0", 16) for cell in cells], np.uint32).view(np.int32)


@pytest.mark.parametrize(
    ("count_type", "to_hash"),
    [
        (pa.int32(), pa.array),
        (pa.float64(), lambda cells: pa.array(cells, pa.large_string())),
        (pa.string(), lambda cells: pa.array(cells).dictionary_encode()),
        (pa.int64(), signed),
    ],
)
def test_parquet_gives_the_same_rows(tmp_path, monkeypatch, count_type, to_hash):
    monkeypatch.setattr(readers, "PARQUET_BATCH_ROWS", 64)
    table = pa.table({"Id": range(150), **parquet_columns(count_type, to_hash)})
    parquet.write_table(table.select(table.column_names[::-1]), tmp_path / "a", row_group_size=100)
    assert load(tmp_path / "a") == ROWS


def test_a_parquet_column_of_nulls_is_missing_values(tmp_path):
    columns = parquet_columns(pa.int32(), pa.array) | {"I1": pa.nulls(150), "C26": pa.nulls(150)}
    parquet.write_table(pa.table(columns), tmp_path / "a")
    assert load(tmp_path / "a") == [[row[0], 0, *row[2:-1], 0] for row in ROWS]


def test_float32_hashes_are_taken_only_while_they_are_exact(tmp_path):
    columns = parquet_columns(pa.int32(), pa.array)
    for name, last in (("exact", 2**24 - 1), ("rounded", 2**24 + 1)):
        hashes = np.array([7] * 149 + [last], np.float32)
        parquet.write_table(pa.table(columns | {"C2": hashes}), tmp_path / name)
    assert load(tmp_path / "exact")[-1][15] == 2**24 - 1
    assert "row 150, field C2: 16777216.0 was rounded" in refusal(tmp_path / "rounded")


def test_a_bad_parquet_value_is_named_by_row_and_field(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "PARQUET_BATCH_ROWS", 64)
    columns = parquet_columns(pa.int32(), pa.array) | {"I2": [1.0] * 149 + [0.5]}
    parquet.write_table(pa.table(columns), tmp_path / "a")
    assert "row 150, field I2: 0.5 is not a count" in refusal(tmp_path / "a")


@needs_criteo
@pytest.mark.parametrize(
    ("name", "separator", "skip", "rows", "clicks"),
    [
        ("criteo_kaggle_10k.tsv", "\t", 0, 10_000, 2_182),
        ("criteo_kaggle_2k_id_header.csv", ",", 1, 1_999, 418),
        ("criteo_200_floats_header.csv", ",", 1, 200, 49),
    ],
)
def test_real_samples_match_a_plain_python_reading(name, separator, skip, rows, clicks):
    lines = (CRITEO / name).read_text().splitlines()[skip:]
    loaded = load(CRITEO / name)
    assert loaded == reference([line.split(separator)[-40:] for line in lines])
    assert (len(loaded), sum(row[0] for row in loaded)) == (rows, clicks)


@needs_criteo
def test_the_three_samples_that_share_rows_load_as_the_same_rows():
    original = load(CRITEO / "criteo_kaggle_10k.tsv")
    assert load(CRITEO / "criteo_kaggle_2k_id_header.csv") == original[:1999]
    assert load(CRITEO / "criteo_kaggle_day_0.tsv.gz") == original[:50]
