import gzip
import os

import pytest

from recipes.dlrm.criteo import find_files
from tests.recipes.dlrm.criteo.clicks import as_text, make_cells, refusal, write

CELLS = make_cells(20)
TSV = as_text(CELLS)


def fill(folder, *names):
    for name in names:
        write(folder / name, TSV)


def found(*paths):
    return [path.name for path in find_files([*map(str, paths)])]


@pytest.mark.parametrize("ending", ["", "/", "/*", "/day_*", "/**"])
def test_a_folder_or_glob_gives_its_data_in_natural_order(tmp_path, ending):
    fill(
        tmp_path, "day_10", "day_2", "day_0", ".day_1", "README", "_SUCCESS", "day_0.md5", "a.json"
    )
    write(tmp_path / "day_2.gz", gzip.compress(TSV.encode()))
    assert found(f"{tmp_path}{ending}") == ["day_0", "day_2", "day_10"]


def test_a_list_keeps_its_order_and_reads_no_file_twice(tmp_path):
    fill(tmp_path, "a", "b", "c")
    assert found(tmp_path / "c", tmp_path) == ["c", "a", "b"]


def test_kaggles_folder_gives_the_labelled_file(tmp_path):
    fill(tmp_path, "train.txt", "readme.txt", "dac.tar.gz")
    write(tmp_path / "test.txt", as_text([row[1:] for row in CELLS]))
    assert found(tmp_path) == ["train.txt"]


def test_labelled_test_files_come_last_where_rows_are_held_out(tmp_path):
    fill(tmp_path, "train.txt", "test.txt")
    assert found(tmp_path) == ["train.txt", "test.txt"]


def test_home_relative_and_bracketed_paths(tmp_path, monkeypatch):
    fill(tmp_path, "day[1].tsv", "notes.txt")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert find_files(["~/day[1].tsv", "notes.txt"]) == sorted(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("absent.tsv", "There is no file or folder"),
        ("~nobody-here/a", "There is no file or folder"),
        ("day_*", "No file matches"),
        ("empty", "holds no Criteo data files"),
        ("links", "No such file"),
        ("pipe", "is a pipe"),
        ("gs://bucket/day_0", "is a URL"),
        ("", "is empty"),
    ],
)
def test_a_path_without_data_is_refused(tmp_path, monkeypatch, typed, cause):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, "empty/README.md", "links/day_0")
    (tmp_path / "links/day_1").symlink_to("gone")
    os.mkfifo("pipe")
    assert cause in refusal(typed)
