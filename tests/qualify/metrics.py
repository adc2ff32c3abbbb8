"""Measurements, made up."""

from harness.qualify.measured import CaseMetrics, Environment, Measured

CONDITIONS = {"runtime.mode": "replicas", "execution": "replay", "train.batch_size": 64}


def case(**keys):
    return CaseMetrics(**{"conditions": CONDITIONS, "runs": 3, "drift": 0.01} | keys)


def measured(cases, **environment):
    keys = {"device": "tpu", "chip": "v4", "devices": 4, "hosts": 1, "python": "3.11.2"}
    keys |= {"packages": {"torch_xla": "2.9.0"}, "revisions": {"torch_xla": "5fab7053df86c8d5"}}
    return Measured(suite="release", environment=Environment(**keys | environment), cases=cases)
