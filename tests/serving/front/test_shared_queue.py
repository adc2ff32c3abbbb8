"""Several servers on a real Redis."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from tests.servers import Redis, command, in_process
from tests.support import eventually

REQUESTS = [
    {
        "prompt": f"Request {n}",
        "temperature": n % 2,
        "seed": n,
        "max_tokens": 60,
        "ignore_eos": True,
    }
    for n in range(8)
]


@pytest.fixture
def store():
    with Redis() as running:
        yield running


@pytest.fixture(scope="module")
def wanted(server):
    return [server.text(**keys) for keys in REQUESTS]


def shared(store):
    return f"serve.queue={store.url}", "serve.claim_s=1"


def test_work_of_a_killed_server_is_claimed_by_the_other(tmp_path, oracle, store, wanted):
    keys = [f"recipe.model='{oracle.folder}'", "recipe.slots=4", "runtime.backend=eager"]
    with (
        command(tmp_path, *keys, *shared(store)) as doomed,
        in_process(oracle.folder, *shared(store)) as ours,
        ThreadPoolExecutor(8) as pool,
    ):
        with ours.paused():
            replies = [pool.submit(ours.streamed_text, **keys) for keys in REQUESTS]
            client = redis.Redis(port=store.port, host="127.0.0.1")
            eventually(lambda: any(len(client.get(k) or "") for k in client.keys("*progress*")))
            doomed.process.kill()
        assert [reply.result() for reply in replies] == wanted
        assert any(order.generated for order in ours.submitted)


def test_an_outage_gives_503_loses_no_open_request_and_heals(oracle, store, wanted):
    with (
        in_process(oracle.folder, *shared(store)) as one,
        in_process(oracle.folder, *shared(store)) as two,
        ThreadPoolExecutor(8) as pool,
    ):
        with one.paused() as steps, two.paused():
            replies = [pool.submit(one.streamed_text, **keys) for keys in REQUESTS]
            eventually(lambda: len(one.submitted + two.submitted) == 8)
            for _ in range(20):
                steps.release()
            store.stop()
            eventually(lambda: one.health() == two.health() == 503)
            refused = two.post("/v1/completions", prompt="a")
            assert (refused.status_code, "Redis" in refused.text) == (503, True)
            store.start()
        assert [reply.result() for reply in replies] == wanted
        eventually(lambda: two.health() == 200)
        assert two.text(**REQUESTS[0]) == wanted[0]


def test_the_queue_is_bounded_holds_json_and_expires(oracle, store):
    client = redis.Redis(port=store.port, host="127.0.0.1")
    with (
        in_process(oracle.folder, *shared(store), "serve.max_waiting=4") as one,
        ThreadPoolExecutor(2) as pool,
    ):
        with one.paused():
            replies = [pool.submit(one.text, prompt="a", n=4)]
            eventually(lambda: len(one.submitted) == 4)
            replies.append(pool.submit(one.text, prompt="b", n=4))
            [work] = client.keys("*work")
            eventually(lambda: client.xlen(work) == 8)
            assert one.post("/v1/completions", prompt="c").status_code == 429
            prompts = [json.loads(fields[b"order"])["prompt"] for _, fields in client.xrange(work)]
            assert prompts == [oracle.encode("a")] * 4 + [oracle.encode("b")] * 4
            assert all(client.pttl(key) > 0 for key in client.scan_iter())
        assert all(isinstance(reply.result(), str) for reply in replies)
        assert client.xlen(work) == 0
