"""A step on a table, with a fault that changes only what it costs."""

from recipes.devices.spec import DevicesSpec


class CostlySpec(DevicesSpec):
    fault: str

    main = "tests.qualify.costly:main"

    def judge(self, metrics):
        pass


def main(worker):
    import torch

    from harness.runtime.compiles import CompileWatch

    runtime, fault, compiles = worker.runtime, worker.config.recipe.fault, CompileWatch(worker)

    def step(state, inputs):
        rows = inputs["rows"] @ state["weight"]
        if fault == "matmul":
            rows = rows @ state["weight"]
        if fault == "gather":
            rows = rows + runtime.all_gather(rows + 0)[32:]
        if fault == "undonated":
            return {"table": state["table"].index_add(0, inputs["ids"], rows)}
        state["table"].index_add_(0, inputs["ids"], rows)
        return {"sum": rows.sum()}

    state = runtime.put({"table": torch.ones(5000, 16), "weight": torch.eye(16)}, split=False)
    inputs = runtime.put({"rows": torch.ones(32, 16), "ids": torch.arange(32)}, split=True)
    for output in runtime.compile(step)(state, inputs).values():
        runtime.fetch(output)
    compiles.check({}, warming_up=True)
