import pytest

from harness.preflight.facts import host
from tests.preflight.machine import Machine


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as made:
        yield made


@pytest.fixture
def impatient(monkeypatch):
    """Give up on a silent endpoint sooner."""
    monkeypatch.setattr(host, "_PATIENCE_S", 0.5)
