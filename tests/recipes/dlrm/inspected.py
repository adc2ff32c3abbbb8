"""DLRM that tells what its steps gather and scatter, and whether its tables stay where they are."""

import re

from recipes.dlrm.spec import DlrmSpec

INSPECTED = ["recipe._target_=tests.recipes.dlrm.inspected.InspectedSpec"]
_RESULT = re.compile(r"^\s*(?:ROOT )?%?(\S+) = \w+\[([\d,]*)\]", re.MULTILINE)
_INDEXING = re.compile(r" (?:gather|scatter)\((?:\S+ )?%?([^ ,]+), (?:\S+ )?%?([^ ,)]+)")


class InspectedSpec(DlrmSpec):
    main = "tests.recipes.dlrm.inspected:main"


def main(worker):
    from torch_xla import _XLAC

    from harness.training.loop import train
    from recipes.dlrm.recipe import Dlrm

    class Inspected(Dlrm):
        addresses = ()

        def step(self, state, batch, lr):
            tables = [name for name in state if name.endswith("table") and len(state[name]) > 100]
            if worker.config.runtime.execution == "lazy":
                _XLAC._xla_wait_device_ops([])
                self.addresses += ([_XLAC._unsafe_buffer_pointer(state[n]) for n in tables],)
            loss = super().step(state, batch, lr)
            self.program = _XLAC._get_xla_tensors_hlo([loss, *(state[n] for n in tables)])
            return loss

    task = Inspected(worker)
    train(task)
    shapes = {
        name: [int(size) for size in sizes.split(",") if size]
        for name, sizes in _RESULT.findall(task.program)
    }
    indexed = [[shapes[name] for name in pair] for pair in _INDEXING.findall(task.program)]
    worker.reporter.metrics({"indexed": indexed, "addresses": task.addresses})
