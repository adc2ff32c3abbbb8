"""A loop inside the compiled program, whose number of rounds the data decides.

torch_xla's own `while_loop` needs the body to read its arguments in order and to hold no constant,
and its `scan` has a fixed length.
"""

from collections.abc import Callable, Hashable

import torch
import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.runtime as xr
from torch_xla.core import xla_op_registry

from harness.runtime.protocol import LoopBody, Tensors
from harness.runtime.xla import private
from harness.runtime.xla.loop_body import LoweredBody

Loop = Callable[[Tensors], Tensors]


def repeat(body: LoopBody, values: Tensors, key: Hashable, known: dict[Hashable, Loop]) -> Tensors:
    """As `Runtime.repeat`. `known` keeps the loops that have a key, for the next lazy step."""
    if key is None:
        return _trace(body, values)(values)
    key = key, *((name, value.shape, value.dtype) for name, value in values.items())
    if key not in known:
        known[key] = _trace(body, values)
    return known[key](values)


def _trace(body: LoopBody, values: Tensors) -> Loop:
    holders = [xb.create_placeholder_tensor(value.shape, value.dtype) for value in values.values()]
    device = str(torch_xla.device())
    # The token that chains collectives would pull the outer graph into the body, and the reverse.
    token = private.collective_token(device)
    private.set_collective_token(device, None)
    try:
        # A sharding mark on a placeholder itself would try to move its data.
        changed, again = body({n: h * h.new_ones(()) for n, h in zip(values, holders, strict=True)})
    finally:
        private.set_collective_token(device, token)
    one_round = LoweredBody(holders, [again, *changed.values()])
    if one_round.scalars and xr.is_spmd():
        # The compiler would take one for a device's own, and abort the process.
        raise ValueError(
            "Under SPMD the body of `repeat` can use no Python number but 0 and 1, and no "
            "tensor from outside. Put them among its values."
        )
    targets = [list(values).index(name) for name in changed]

    def advance(_: xb.Op, *carried: xb.Op) -> list[xb.Op]:
        again, *results = one_round(carried)
        new = dict(zip(targets, results, strict=True))
        return [again, *(new.get(i, op) for i, op in enumerate(carried))]

    def loop(*carried: xb.Op) -> xb.Op:
        final = xb.Op.mkwhile(carried, lambda again, *_: again, advance)
        return xb.Op.tuple([final.get_tuple_element(i) for i in (0, *(t + 1 for t in targets))])

    # Only names are kept, since the body's own tensors would be computed at the next sync.
    operation, names = xla_op_registry.register("repeat", loop), list(changed)

    def run(values: Tensors) -> Tensors:
        first = torch.ones((), dtype=torch.bool, device=device)
        _, *results = operation(first, *values.values(), *one_round.scalars)
        return dict(zip(names, results, strict=True))

    return run
