"""The self-check tells a wrong result from a reference that never came."""

from types import SimpleNamespace

import pytest

from harness.errors import WorkerError, WrongResultError
from harness.serving.front.dispatcher import KILLED_TWICE
from harness.serving.front.self_check import start_self_check
from harness.serving.wire import Token, Update


@pytest.mark.parametrize(
    ("outcome", "error", "words"),
    [
        ({"finish": "error", "error": KILLED_TWICE}, WorkerError, "no reference"),
        ({"finish": "length", "tokens": [Token(id=0)]}, WrongResultError, r"PyTorch \[0\]"),
    ],
)
def test_only_other_tokens_are_a_wrong_result(server, monkeypatch, outcome, error, words):
    def answer(_, sequence):
        sequence.record(Update(id=0, **outcome))

    monkeypatch.setattr("harness.serving.front.self_check._BATCHED_ROUNDS", 0)
    checked = SimpleNamespace(front=server.server.front, url=server.url, call=answer)
    with pytest.raises(error, match=words):
        start_self_check(checked).result()
