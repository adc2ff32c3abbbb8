import gzip
import os

import pytest

from recipes.dlrm.criteo import find_files, select_files
from tests.jobs import config_of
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
    fill(tmp_path, "day_10", "day_2", "day_0", ".day_1", "_SUCCESS", "day_0.bak")
    for name in ("README", "day_0.md5", "a.json"):
        write(tmp_path / name, "word " * 40 + "\n" + "1, " * 50)
    write(tmp_path / "day_2.gz", gzip.compress(TSV.encode()))
    assert found(f"{tmp_path}{ending}") == ["day_0", "day_2", "day_10"]


def test_a_list_keeps_its_order_and_reads_no_file_twice(tmp_path):
    fill(tmp_path, "a", "b", "c")
    assert found(tmp_path / "c", tmp_path) == ["c", "a", "b"]


def test_kaggles_folder_gives_the_labelled_file(tmp_path):
    fill(tmp_path, "train.txt", "dac.tar.gz", "old/train.txt")
    write(tmp_path / "readme.txt", "Display advertising\n")
    write(tmp_path / "test.txt", as_text([row[1:] for row in CELLS]))
    assert found(tmp_path) == ["train.txt"]
    assert str(select_files([str(tmp_path)])).endswith(
        "(train.txt). Left out: archives (dac.tar.gz); subfolders (old); "
        "files without Criteo rows (readme.txt); files without labels (test.txt)"
    )


def test_a_run_says_its_files_and_rows_even_from_the_cache(tmp_path):
    fill(tmp_path, "day_0.tsv", "day_1.log", "day_2.zip")
    config = config_of("recipe=dlrm_kaggle", f"recipe.data.path={tmp_path}")
    for _ in range(2):
        said = []
        assert config.recipe.prepare(config, said.append)["rows"] == 40
        assert said[0].startswith("Found 2 Criteo files")
        assert said[0].endswith("(day_0.tsv, day_1.log). Left out: archives (day_2.zip).")


def test_a_log_of_badly_written_rows_is_refused_and_not_passed_over(tmp_path):
    fill(tmp_path, "day_0.tsv")
    write(tmp_path / "day_1.log", as_text([[row[0], *["1 000"] * 4, *row[5:]] for row in CELLS]))
    assert "day_1.log, line 1, field I1" in refusal(tmp_path)


def test_rows_are_read_whatever_their_file_is_called(tmp_path):
    fill(tmp_path, "day_0.tsv", "day_1.log", "day_2.log", "day_2.bak")
    write(tmp_path / "download.log", "100% saved\n")
    assert found(tmp_path) == ["day_0.tsv", "day_1.log", "day_2.log"]
    assert found(tmp_path / "*.log") == ["day_1.log", "day_2.log"]
    assert found(tmp_path / "*.bak") == ["day_2.bak"]
    assert (
        "day_2.bak" not in str(select_files([str(tmp_path), f"{tmp_path}/*.bak"])).split("Left")[1]
    )


@pytest.mark.parametrize("ending", ["", "/data", "/data/day=*", "/data/*/*.parquet", "/**"])
def test_the_hubs_partitions_are_read_in_order(tmp_path, ending):
    parts = [f"data/day=2015-02-{day}/part-{part}.parquet" for day in (15, 16) for part in (2, 10)]
    fill(tmp_path, *parts, ".cache/part-0")
    write(tmp_path / "README.md", "# Clicks\n")
    selection = select_files([f"{tmp_path}{ending}"])
    assert selection.files == [tmp_path / part for part in parts]
    assert "subfolders" not in str(selection)


@pytest.mark.parametrize("ending", ["**", "*/*", "**/part-*"])
def test_a_glob_enters_a_folder_that_is_set_aside_only_by_name(tmp_path, ending):
    folder = tmp_path / "_mine[1]"
    fill(folder, "a/part-0", "_temporary/part-1", "_temporary/0/task/part-2", "a.bak/part-3")
    selection = select_files([f"{folder}/{ending}"])
    assert selection.files == [folder / "a/part-0"]
    assert str(selection).endswith("Left out: hidden files and backups (_temporary, a.bak)")
    assert found(f"{folder}/_temp*/**") == ["part-2", "part-1"]


def test_other_subfolders_are_taken_only_by_the_glob_that_the_refusal_gives(tmp_path):
    folder = tmp_path / "clicks [2015]"
    fill(folder, "test/a/0", "train/a/1")
    message = refusal(folder)
    assert "subfolders (test, train)" in message
    assert found(message.split("'")[1]) == ["1", "0"]


def test_labelled_test_files_come_last_where_rows_are_held_out(tmp_path):
    fill(tmp_path, "train.txt", "test.txt")
    assert found(tmp_path) == ["train.txt", "test.txt"]


def test_home_relative_and_bracketed_paths(tmp_path, monkeypatch):
    fill(tmp_path, "day[1].tsv", "notes.txt")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert find_files(["~/day[1].tsv", "notes.txt"]) == sorted(tmp_path.iterdir())
    fill(tmp_path, "é=[1]/day_0", "é=[1]/day_7", "é=1/day_1")
    assert found("~/é=[1]/day_[0-3]") == ["day_0"]
    assert found("é=[1]/day_*") == found("é=[1]") == ["day_0", "day_7"]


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
    fill(tmp_path, "links/day_0")
    write(tmp_path / "empty/README.md", "# Clicks\n")
    (tmp_path / "empty/again").symlink_to(".")
    (tmp_path / "links/day_1").symlink_to("gone")
    os.mkfifo("pipe")
    assert cause in refusal(typed)
