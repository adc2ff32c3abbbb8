"""Batching, on a stand-in for the model whose cache holds the tokens themselves."""

import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.models.shapes import PAGE, Bucket, Shapes
from harness.serving.engine.engine import Engine
from tests.engines import answer, drain, ids, order

VOCABULARY = 50


class HistoryRunner:
    """Its logits are a hash of all that a row can read, so any mix-up of pages changes them."""

    def __init__(self, slots=4, replicas=1, chunk=8):
        self.shapes = Shapes(slots=slots, context=100, chunk=chunk, replicas=replicas)
        self.cache = np.full((replicas, self.shapes.spare_page, PAGE), -1)
        self.runs = []

    def run(self, rows):
        self.runs.append(rows)
        replicas = [row.replica for row in rows]
        # Raises if no compiled shape would take the batch.
        self.shapes.fitting(
            max(map(replicas.count, replicas)),
            max(len(row.tokens) for row in rows),
            max(row.start + len(row.tokens) for row in rows),
        )
        for row in rows:
            for position, token in enumerate(row.tokens, row.start):
                self.cache[row.replica, row.pages[position // PAGE], position % PAGE] = token
        return [self._logits(row) for row in rows]

    def _logits(self, row):
        history, end = self.cache[row.replica, row.pages].ravel(), row.start + len(row.tokens)
        seeds = [zlib.crc32(history[: n + 1]) for n in range(end - row.wanted, end)]
        logits = [np.random.default_rng(seed).normal(size=VOCABULARY) for seed in seeds]
        return np.float32(logits).reshape(-1, VOCABULARY)

    def copy_page(self, replica, source, target):
        self.cache[replica, target] = self.cache[replica, source]


def tokens(count):
    return [n % VOCABULARY for n in range(count)]


REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.integers(1, 70).map(tokens),
        "new_tokens": st.integers(0, 12),
        "beams": st.sampled_from([1, 1, 3]),
        "temperature": st.sampled_from([0, 1]),
        "seed": st.integers(0, 3),
        "stop_ids": st.sampled_from([[], [1, 2, 3]]),
        "prompt_logprobs": st.booleans(),
    }
)


@given(
    st.lists(st.tuples(REQUESTS, st.integers(0, 5), st.booleans()), max_size=8), st.integers(1, 3)
)
def test_a_reply_does_not_depend_on_what_joins_or_leaves_beside_it(arrivals, replicas):
    engine = Engine(HistoryRunner(replicas=replicas), VOCABULARY)
    updates, kept = [], []
    for number, (keys, pause, leaves) in enumerate(arrivals):
        engine.submit(order(number, **keys))
        updates += [update for _ in range(pause) for update in engine.step()]
        if leaves:
            engine.cancel(number)
        else:
            kept.append(order(number, **keys))
    rest = drain(engine)
    for one in kept:
        (alone,) = answer(HistoryRunner(chunk=100), [one], VOCABULARY)
        assert [update for update in updates if update.id == one.id] + rest[one.id] == alone


def test_a_long_prompt_does_not_stall_a_running_sequence():
    engine = Engine(runner := HistoryRunner(), VOCABULARY)
    engine.submit(order(0, [1], 50))
    engine.step()
    engine.submit(order(1, tokens(80)))
    for _ in range(20):
        engine.step()
    assert [len(rows[0].tokens) for rows in runner.runs[1:]] == [1, 8] * 10


def test_no_step_runs_once_every_sequence_has_stopped():
    (free,) = answer(HistoryRunner(), [order(0, [1], 30)], VOCABULARY)
    stop = ids(free)[2]
    (stopped,) = answer(runner := HistoryRunner(), [order(0, [1], 30, stop_ids=[stop])], VOCABULARY)
    assert (ids(stopped), stopped[-1].finish, len(runner.runs)) == (ids(free)[:3], "stop", 3)
    assert (len(ids(free)), free[-1].finish) == (30, "length")


def test_a_cancelled_sequence_frees_its_slot_at_once():
    engine = Engine(HistoryRunner(slots=1), VOCABULARY)
    for number in range(3):
        engine.submit(order(number, [1], 50))
    engine.step()
    for number in (0, 1, 99):
        engine.cancel(number)
    assert [update.id for update in engine.step()] == [2]


def test_a_wide_search_is_not_overtaken_while_it_waits_for_slots():
    engine = Engine(HistoryRunner(), VOCABULARY)
    for one in (order(0, [1]), order(1, [1], beams=4), order(2, [1])):
        engine.submit(one)
    assert list(drain(engine)) == [0, 1, 2]


def test_sequences_spread_over_the_replicas():
    answer(runner := HistoryRunner(replicas=2), [order(n, [n]) for n in range(4)], VOCABULARY)
    assert sorted(row.replica for row in max(runner.runs, key=len)) == [0, 0, 1, 1]


def test_a_resumed_sequence_goes_on_as_if_it_had_never_stopped():
    keys = {"temperature": 1.0, "seed": 7, "frequency_penalty": 1.0, "repetition_penalty": 1.5}
    (whole,) = answer(HistoryRunner(), [order(0, tokens(5), 30, **keys)], VOCABULARY)
    resumed = order(1, tokens(5), 30, generated=ids(whole)[:13], **keys)
    assert ids(*answer(HistoryRunner(), [resumed], VOCABULARY)) == ids(whole)[13:]


def test_a_lone_short_request_gets_the_smallest_of_a_few_shapes():
    shapes = Shapes(slots=16, context=2048, chunk=128)
    assert shapes.fitting(rows=1, tokens=1, positions=20) == Bucket(1, 1, 128 // PAGE)
    assert shapes.fitting(rows=16, tokens=1, positions=2048) == Bucket(16, 1, 2048 // PAGE)
    assert len(shapes.buckets) == 20
