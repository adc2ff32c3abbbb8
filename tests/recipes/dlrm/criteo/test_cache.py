import gzip
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.errors import InputError
from recipes.dlrm import criteo
from tests.recipes.dlrm.criteo.clicks import (
    as_lists,
    as_text,
    load,
    make_cells,
    parsed,
    reference,
    refusal,
    write,
)
from tests.support import ROOT

CELLS = make_cells(2000)
ROWS = reference(CELLS)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "clicks.tsv", as_text(CELLS))


def stored():
    return sorted(each.suffix for each in criteo.cache_root().iterdir() if each.suffix != ".lock")


def in_new_process(code, path):
    start = (
        "import os, resource, signal, sys; from recipes.dlrm import criteo\n"
        "files = criteo.find_files(sys.argv[1:])\n"
    )
    command = [sys.executable, "-B", "-c", start + code, path]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_reads_run_across_files(tmp_path):
    for number, part in enumerate([CELLS[:3], [], CELLS[3:4], CELLS[4:8]]):
        write(tmp_path / f"day_{number}", as_text(part))
    clicks = parsed(tmp_path)
    assert len(clicks) == 8
    for start in range(9):
        for stop in range(start, 9):
            assert as_lists(clicks.read(start, stop)) == ROWS[start:stop]
    with pytest.raises(IndexError):
        clicks.read(0, 9)


def test_a_cached_file_is_not_parsed_again(path):
    load(path)
    assert load(path, say=pytest.fail) == ROWS
    assert criteo.cache_bytes_needed([path]) == 0


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_estimate_is_near_the_space_taken(tmp_path, pack):
    path = write(tmp_path / "clicks", pack(as_text(CELLS).encode()))
    assert criteo.cache_bytes_needed([path]) == pytest.approx(2000 * 157, rel=0.1)


def test_a_change_that_keeps_size_and_date_replaces_the_entry(path):
    load(path)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write(path, as_text(CELLS[::-1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(path) == ROWS[::-1]
    assert stored() == [".rows"]


def test_a_running_job_keeps_its_rows_when_another_parses_a_newer_file(path):
    running = parsed(path)
    assert load(write(path, as_text(CELLS[:5]))) == ROWS[:5]
    assert as_lists(running.read(0, 2000)) == ROWS


def test_a_file_that_grows_while_it_is_parsed_is_not_cached(path):
    with pytest.raises(InputError, match="changed while it was read"):
        load(path, say=lambda text: write(path, as_text(CELLS * 2)))
    assert stored() == []


def test_a_second_job_waits_for_the_first_and_uses_its_result(path):
    said, second = [], []

    def first_job_says(text):
        if not second:
            second.append(pool.submit(load, path, say=said.append))
            while not said and not second[0].done():
                os.sched_yield()

    with ThreadPoolExecutor(1) as pool:
        assert load(path, say=first_job_says) == second[0].result() == ROWS
    assert said == [f"Waiting for another job that is parsing {path}"]


def test_a_killed_job_leaves_nothing_that_is_taken_for_rows(path):
    kill_on_long_write = (
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (15700, 15700)); criteo.parse(files, print)"
    )
    assert in_new_process(kill_on_long_write, path).returncode < 0
    assert stored() == [".partial"]
    assert load(path) == ROWS
    assert stored() == [".rows"]


def test_running_out_of_room_names_the_fix_and_frees_the_space(path):
    code = "resource.setrlimit(resource.RLIMIT_FSIZE, (15700, 15700)); criteo.parse(files, print)"
    error = in_new_process(code, path).stderr.splitlines()[-1]
    assert "InputError: Cannot write" in error
    assert "XDG_CACHE_HOME" in error
    assert stored() == []


def test_a_cache_folder_that_cannot_be_made_names_the_fix(path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert "XDG_CACHE_HOME" in refusal(path)


def test_a_torn_entry_is_reported_to_its_reader_and_parsed_again(path):
    (entry,) = criteo.parse([path], print)
    clicks = criteo.ParsedClicks([entry])
    Path(entry).write_bytes(b"torn")
    with pytest.raises(InputError, match="removed or damaged"):
        clicks.read(0, 10)
    assert load(path) == ROWS


def test_the_preflight_imports_no_pyarrow_and_parsing_no_torch(path):
    code = (
        "criteo.cache_bytes_needed(files); print('pyarrow' in sys.modules)\n"
        "criteo.parse(files, len); print('torch' in sys.modules)"
    )
    assert in_new_process(code, path).stdout.split() == ["False", "False"]
