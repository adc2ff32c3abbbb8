"""A traced function as the body of an XLA loop."""

from collections.abc import Sequence

import torch_xla.core.xla_builder as xb
from torch import Tensor

from harness.runtime.xla import private


class LoweredBody:
    """torch_xla makes a parameter of every scalar, so a loop carries `scalars` after its values."""

    def __init__(self, placeholders: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """With two `results` or more, they are always a tuple."""
        context = private.lowering.LoweringContext("body")
        context.build(list(results))
        self._computation = xb.computation_from_module_proto("body", context.hlo())
        self._results = len(results)
        parameters = dict(sorted(context.device_parameter_id_tensor_mapping().items()))
        places = {context.tensor_parameter_id(one): at for at, one in enumerate(placeholders)}
        others = [number for number in parameters if number not in places]
        places |= {number: at for at, number in enumerate(others, len(placeholders))}
        self._operands = [places[number] for number in parameters]
        self.scalars: list[Tensor] = [parameters[number] for number in others]

    def __call__(self, carried: Sequence[xb.Op]) -> list[xb.Op]:
        results = xb.Op.call(self._computation, [carried[at] for at in self._operands])
        return [results.get_tuple_element(at) for at in range(self._results)]
