"""Operations that a compiled step needs and PyTorch lacks. These are their eager forms."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from harness.runtime.protocol import Tensors

# For each dimension, an integer or a tensor of one.
Corner = Sequence[Tensor | int]


class Primitives:
    on_tpu = False

    def matmul(self, values: Tensor, stored: Tensor, transposed: bool = False) -> Tensor:
        """Return `values @ stored` in fp32, whatever `stored` is kept in. Batches must be equal."""
        return values @ (stored.mT if transposed else stored).float()

    def read(self, tensor: Tensor, corner: Corner, size: Sequence[int]) -> Tensor:
        """Return a slice whose place is not compiled in. It must lie within the tensor."""
        for dimension, (start, length) in enumerate(zip(corner, size, strict=True)):
            tensor = tensor.narrow(dimension, int(start), length)
        return tensor

    def write(self, tensor: Tensor, corner: Corner, part: Tensor) -> Tensor:
        """Return the tensor with such a slice replaced. It may have been changed in place."""
        self.read(tensor, corner, part.shape).copy_(part)
        return tensor

    def repeat(
        self, body: Callable[..., Tensors], carried: Tensors, fixed: Tensors, *static: Hashable
    ) -> Tensors:
        """While the scalar `carried["again"]` holds, `carried = body(*static, **carried, **fixed)`.

        The body is traced once, so it must use no tensor but its arguments, and change none.
        """
        while carried["again"]:
            carried = body(*static, **carried, **fixed)
        return carried


# By the type of a tensor's device. A runtime with a device of its own adds to it.
BY_DEVICE = {"cpu": Primitives()}


def primitives_for(tensor: Tensor) -> Primitives:
    return BY_DEVICE[tensor.device.type]
