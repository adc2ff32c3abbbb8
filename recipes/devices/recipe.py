"""Each rank checks the collectives, and times its own device."""

import time

import torch
from torch import Tensor

from harness.errors import WrongResultError
from harness.runtime.compiles import CompileWatch
from harness.runtime.protocol import Runtime, Step, Tensors
from harness.runtime.worker import Worker
from recipes.devices.spec import DevicesSpec

# Matmuls in one program, so that its launch counts for little.
_CHAIN = 8


def main(worker: Worker) -> None:
    spec, runtime, placement = worker.config.recipe, worker.runtime, worker.job.placement
    assert isinstance(spec, DevicesSpec)
    compiles, bench = CompileWatch(worker), _Bench(worker, spec.rounds)
    _check_collectives(runtime)
    size = int(spec.setting("matmul_size", placement.device))
    own = [1000 * bench.matmul(size), placement.host_index]
    times, hosts = bench.gather(own).T.tolist()
    metrics = {
        "matmul_ms": times,
        "device_hosts": [int(host) for host in hosts],
        "slow_factor": spec.setting("slow_factor", placement.device),
        "matmul_gflop_s": 2 * size**3 / max(times) / 1e6,
    }
    summary = f"The slowest device multiplies at {metrics['matmul_gflop_s']:,.0f} GFLOP/s."
    if runtime.devices > 1:
        count = int(spec.setting("all_reduce_mb", placement.device) * 1e6) // 4
        # Bus bandwidth: a ring moves this many times the data over each link.
        moved = 4 * count * 2 * (runtime.devices - 1) / runtime.devices
        metrics["all_reduce_gb_s"] = moved / bench.all_reduce(count) / 1e9
        summary += f" All-reduce moves {metrics['all_reduce_gb_s']:.3g} GB/s."
    compiles.check({}, warming_up=True)
    if worker.leads:
        worker.reporter.metrics(metrics)
    worker.say(summary)


def _check_collectives(runtime: Runtime) -> None:
    """Check each collective on small, distinct whole numbers, whose sums are exact."""

    def exchange(state: Tensors, inputs: Tensors) -> Tensors:
        own = inputs["own"] + 0
        return {
            "all-reduce": runtime.all_reduce([own])[0],
            "all-gather": runtime.all_gather(own[:8] + 0),
            "reduce-scatter": runtime.reduce_scatter(own + 0),
        }

    devices, rank = runtime.devices, runtime.rank
    generator = torch.Generator().manual_seed(0)
    everyone = torch.randint(100, (devices, 8 * devices), generator=generator).float()
    expected = {
        "all-reduce": everyone.sum(0),
        "all-gather": everyone[:, :8].flatten(),
        "reduce-scatter": everyone.sum(0).chunk(devices)[rank],
    }
    outputs = runtime.compile(exchange)({}, runtime.put({"own": everyone[rank]}, split=True))
    for name, wanted in expected.items():
        if not torch.equal(found := runtime.fetch(outputs[name]), wanted):
            raise WrongResultError(
                f"On device {rank}, {name} gave {found[:8].tolist()}, not {wanted[:8].tolist()}."
            )


class _Bench:
    def __init__(self, worker: Worker, rounds: int) -> None:
        self._runtime, self._reporter, self._rounds = worker.runtime, worker.reporter, rounds
        self._gather = self._runtime.compile(
            lambda state, inputs: {"rows": self._runtime.all_gather(inputs["row"] + 0)}
        )

    def gather(self, row: list[float]) -> Tensor:
        inputs = self._runtime.put({"row": torch.tensor([row], dtype=torch.float32)}, split=True)
        return self._runtime.fetch(self._gather({}, inputs)["rows"])

    def matmul(self, size: int) -> float:
        def chain(state: Tensors, inputs: Tensors) -> Tensors:
            product = inputs["values"]
            for _ in range(_CHAIN):
                product = product @ inputs["values"]
            return {"mean": product.mean()[None]}

        # A matrix of 1/size is its own square, so nothing overflows or becomes subnormal.
        return self._best(chain, torch.full((size, size), 1 / size)) / _CHAIN

    def all_reduce(self, count: int) -> float:
        def add_up(state: Tensors, inputs: Tensors) -> Tensors:
            return {"mean": self._runtime.all_reduce([inputs["values"]])[0].mean()[None]}

        return self._best(add_up, torch.ones(count))

    def _best(self, step: Step, values: Tensor) -> float:
        """Return a step's best time in seconds. The first round compiles, and is left out."""
        inputs = self._runtime.put({"values": values}, split=True)
        compiled, times = self._runtime.compile(step), []
        for number in range(self._rounds + 1):
            self._reporter.at("train" if number else "compile")
            self.gather([0, 0])  # all start together, so that none is timed while it waits
            began = time.perf_counter()
            self._runtime.fetch(compiled({}, inputs)["mean"])
            times.append(time.perf_counter() - began)
        return min(times[1:])
