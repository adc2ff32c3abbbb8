"""Callers that do not belong: stray clients, and hosts of another or an earlier job."""

import json
import socket
import time
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.pod.rollcall import messages, profile, rendezvous
from tests.pod.rollcall.pods import Pod, common_error, statuses

pytestmark = pytest.mark.slow

HELLO = {"roll_call": "Hello", "job": "", "index": 1, "waited_s": 0, "failed": True, "digests": {}}
NOISE = [
    b"GET / HTTP/1.1\r\n\r\n",
    bytes(range(256)),
    b"[" * 4000 + b"\n",
    b"x" * 5_000_000,
    b'{"roll_call":"Ping"}\n' * 20_000,
    b'{"roll_call":"Verdict","findings":[],"culprit":"host 1"}\n',
    json.dumps(HELLO).encode() + b"\n",
    json.dumps({**HELLO, "index": -1}).encode() + b"\n",
]


def test_stray_clients_neither_pass_nor_disturb():
    with Pod(2) as pod, ExitStack() as strays:
        first = pod.start(0)
        for noise in NOISE:
            stray = strays.enter_context(pod.connect())
            with suppress(ConnectionError):
                stray.sendall(noise)
        # More silent ones than host 0 keeps.
        for _ in range(300):
            strays.enter_context(pod.connect())
        assert not first.done()
        for future in (pod.start(1), first):
            assert set(statuses(future.result()).values()) == {"ok"}
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((pod.hosts[0], pod.port))


def test_a_host_of_another_job_is_not_admitted(monkeypatch):
    with Pod(2) as pod:
        monkeypatch.setenv("HARNESS_JOB_ID", "ours")
        first = pod.start(0)
        pod.connect().close()
        monkeypatch.setenv("HARNESS_JOB_ID", "earlier")
        stale = pod.start(1, preflight={"roll_call_s": 1})
        assert "the job there has another HARNESS_JOB_ID" in stale.exception().message
        monkeypatch.setenv("HARNESS_JOB_ID", "ours")
        assert statuses(pod.start(1).result()) == statuses(first.result())


def test_without_an_id_the_list_of_hosts_tells_jobs_apart():
    with Pod(2, wait_s=1.5) as pod:
        first, other = pod.start(0), pod.start(1, hosts=("127.0.0.1", "127.0.0.9"))
        assert "claimed to be host 1 was turned away" in common_error([first]).message
        assert common_error([other]).host == "host 0 (127.0.0.1)"


@pytest.mark.parametrize(("count", "stale_keys"), [(3, {}), (2, {"seed": 1})])
def test_without_an_id_a_host_left_from_an_earlier_start_gives_way(count, stale_keys, monkeypatch):
    monkeypatch.setattr(rendezvous, "SUCCESSOR_S", 3)
    with Pod(count) as pod:
        stale, first = pod.start(1, keys=stale_keys), pod.start(0)
        pod.connect().close()
        time.sleep(0.7)
        fresh = pod.start(1)
        assert "this one gave way" in stale.exception().message
        futures = [first, fresh, *(pod.start(index) for index in range(2, count))]
        assert {statuses(future.result())["agreement"] for future in futures} == {"ok"}


def next_message(lines):
    return next(keys for keys in map(json.loads, lines) if keys["roll_call"] != "Ping")


def test_a_host_of_the_first_protocol_gets_the_verdict_that_names_it(monkeypatch):
    monkeypatch.setenv("HARNESS_JOB_ID", "ours")
    with Pod(3) as pod:
        futures = [pod.start(0), pod.start(2)]
        with pod.connect() as old, old.makefile() as lines:
            hello = {**HELLO, "job": profile._digest("ours"), "failed": False}
            old.sendall(json.dumps(hello).encode() + b"\n")
            while (told := next_message(lines))["roll_call"] == "Waiting":
                pass
        error = common_error(futures)
    assert error.message.startswith("Another version of the harness than host 0's runs on host 1")
    assert (told["roll_call"], told["culprit"]) == ("Verdict", "host 1 (127.0.0.2)")
    assert told["findings"][0]["found"] == error.findings[0].found


def test_a_host_0_of_the_first_protocol_is_named():
    with Pod(2) as pod, socket.create_server((pod.hosts[0], pod.port)) as old:
        member = pod.start(1)
        with old.accept()[0] as link:
            link.sendall(b'{"roll_call":"Waiting","hosts":"","left_s":0}\n')
            assert "(127.0.0.1) runs another version of the harness" in member.exception().message


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
NEAR_MISSES = st.sampled_from(messages.Message.__subclasses__()).flatmap(
    lambda kind: st.fixed_dictionaries(
        {"roll_call": st.just(kind.__name__) | JSON},
        optional=dict.fromkeys(kind.model_fields, JSON),
    )
)


@given(st.binary() | (JSON | NEAR_MISSES).map(lambda value: json.dumps(value).encode()))
def test_any_line_is_a_message_or_is_refused(line):
    with suppress(messages.BadMessage):
        encoded = messages.encode(messages.decode(line))
        assert messages.encode(messages.decode(encoded)) == encoded
