"""Several servers on a real Redis."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import redis

from harness.config.compose import compose
from harness.config.job import JobConfig
from harness.serving.front.checks import check_serve
from harness.serving.front.queues.identity import queue_name
from tests.language_models import write_model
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


def test_a_search_from_a_larger_server_does_not_block_this_one(oracle, store, wanted):
    with in_process(oracle.folder, *shared(store)) as one:
        # It now admits what a server with more slots would put in the queue.
        one.server.front.model = replace(one.server.front.model, slots=8)
        refused = one.post("/v1/completions", prompt="a", num_beams=8, temperature=0)
        assert "more than the 4 slots" in refused.text
        assert one.text(**REQUESTS[0]) == wanted[0]


def test_only_the_same_weights_share_a_queue_whatever_their_name(server, oracle, tmp_path):
    model = server.server.front.model
    copy = shutil.copytree(oracle.folder, tmp_path / "copy")
    tuned = write_model(tmp_path / oracle.folder.name)
    tuned.lm_head.bias.data[5] += 1
    tuned.save_pretrained(tmp_path / oracle.folder.name)
    assert queue_name(replace(model, folder=str(copy), name="copy")) == queue_name(model)
    assert queue_name(replace(model, folder=str(tmp_path / oracle.folder.name))) != queue_name(
        model
    )


ADVISED = "~xla-harness:* +@read +@write +@scripting +@transaction +@connection"


@pytest.mark.parametrize(
    ("flags", "path", "found", "fix"),
    [
        (f"--user default on nopass {ADVISED}", "/1", "answers every command", ""),
        ("--user default on nopass ~* +@all -@scripting", "", "denies the command eval", ADVISED),
        ("--user default on nopass ~* +@all -xclaim", "", "the ACL denies", ADVISED),
        ("--user default on nopass ~other:* +@all", "", "the ACL denies a key", ADVISED),
        ("--replicaof 127.0.0.1 {port}", "", "it is a replica", "primary"),
        ("--cluster-enabled yes --cluster-port {spare}", "", "it is a cluster", "without cluster"),
        ("--maxmemory 1", "", "its memory is full", "maxmemory"),
        ("", "/99", "no database of that number", "/0"),
    ],
)
def test_the_preflight_refuses_a_redis_that_could_not_serve(tmp_path, flags, path, found, fix):
    flags = flags.replace("{spare}", str(Redis().port)).split()
    with Redis("--dir", str(tmp_path), *flags) as store:
        keys = ["recipe=gptj", "serve.port=0", f"serve.queue={store.url}{path}"]
        *_, finding = check_serve(compose("config", JobConfig, keys))
        assert (finding.status, found in finding.found) == ("fail" if fix else "ok", True), finding
        assert fix in finding.fix
        if not fix:
            assert redis.from_url(store.url + path).dbsize() == 0
