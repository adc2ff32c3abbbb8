"""A matrix product with weights that may be narrow or quantised."""

from torch import Tensor

from harness.runtime.primitives import primitives_for
from harness.runtime.protocol import Tensors


def linear(weights: Tensors, name: str, values: Tensor) -> Tensor:
    values = primitives_for(values).matmul(values, weights[f"{name}.weight"])
    if (scale := weights.get(f"{name}.scale")) is not None:
        values = values * scale
    bias = weights.get(f"{name}.bias")
    return values if bias is None else values + bias.float()
