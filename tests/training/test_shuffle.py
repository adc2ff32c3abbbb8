import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.training.shuffle import BLOCK_ROWS, WINDOW_ROWS, ShuffledRows

MANY = 2 * WINDOW_ROWS + 3 * BLOCK_ROWS + 17


def numbers(rows, seed=1):
    def read(start, stop):
        assert 0 <= start <= stop <= rows
        return np.arange(start, stop)

    return ShuffledRows(read, rows, seed)


@pytest.mark.parametrize(
    "rows", [0, 1, 1000, WINDOW_ROWS, WINDOW_ROWS + 1, WINDOW_ROWS + BLOCK_ROWS, MANY]
)
@pytest.mark.parametrize("epoch", [0, 3])
def test_every_row_comes_once_an_epoch(rows, epoch):
    assert np.array_equal(np.sort(numbers(rows).take(epoch, 0, rows)), np.arange(rows))


@pytest.fixture(scope="module")
def whole_order():
    return numbers(MANY).take(2, 0, MANY)


@given(st.lists(st.integers(0, MANY), min_size=2, max_size=3).map(sorted))
def test_order_does_not_depend_on_where_takes_start_or_end(whole_order, cuts):
    shuffled = numbers(MANY)
    for start, stop in itertools.pairwise(cuts):
        assert np.array_equal(shuffled.take(2, start, stop), whole_order[start:stop])


@pytest.mark.parametrize("rows", [1000, MANY])
def test_each_seed_and_epoch_has_its_own_order(rows):
    keys = [(0, 0), (0, 1), (1, 0), (-1, 0)]
    assert len({tuple(numbers(rows, seed).take(epoch, 0, 50)) for seed, epoch in keys}) == 4


def test_a_batch_draws_on_the_whole_of_a_sorted_file():
    rows = 45_840_617
    batch = numbers(rows).take(0, 0, 2048)
    per_tenth = np.bincount(batch * 10 // rows, minlength=10)
    assert per_tenth.min() > 2048 / 10 / 3
    assert np.mean(np.abs(np.diff(batch)) < BLOCK_ROWS) < 0.02


def test_the_end_of_a_huge_epoch_is_reached_in_one_window_of_reads_and_memory():
    rows, asked = 10**13, []

    def read(start, stop):
        asked.append(stop - start)
        return np.arange(start, stop)

    shuffled = ShuffledRows(read, rows, seed=0)
    start = (rows // WINDOW_ROWS - 1) * WINDOW_ROWS
    tracemalloc.start()
    for position in range(start, start + 1280, 128):
        shuffled.take(7, position, position + 128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(asked) == WINDOW_ROWS
    assert peak < 4 * WINDOW_ROWS * 8


def test_structured_rows_stay_whole_and_the_caller_may_change_them():
    stored = np.zeros(100, [("label", "u1"), ("dense", "i4", 3)])
    stored["label"] = np.arange(100)
    stored["dense"] = np.arange(100)[:, None]
    shuffled = ShuffledRows(lambda start, stop: stored[start:stop], 100, seed=0)
    shuffled.take(0, 0, 100)["label"] = 0
    taken = shuffled.take(0, 0, 100)
    assert (taken["dense"] == taken["label"][:, None]).all()


def test_positions_outside_the_epoch_are_refused():
    with pytest.raises(IndexError):
        numbers(10).take(0, 8, 11)
