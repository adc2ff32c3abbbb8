"""The devices as a grid: replicas of a model along one side, and shards of each along the other."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from harness.runtime.protocol import Runtime, Step

# Layouts that programs spell out rely on this value.
REPLICAS = "copies"
SHARDS = "shards"
# For each dimension of a tensor, the side of the grid that it is cut along, if any.
Layout = tuple[str | None, ...]
Laid = tuple[Tensor, Layout]
PerDevice = Callable[..., Sequence[Tensor]]


class Grid(Protocol):
    """A program sees whole tensors, and the compiler adds the communication."""

    replicas: int
    # The same number, by its first name.
    copies: int
    shards: int

    def put(self, blocks: Sequence[Tensor], layout: Layout) -> Tensor:
        """Copy to the devices: a block for each replica or each shard, or one for every device."""

    def fetch(self, tensor: Tensor) -> Tensor:
        """A step's result that is not cut, on the host."""

    def fetch_overtaken(self, tensor: Tensor) -> Tensor:
        """As `fetch`, once a later step has been started. It does not wait for that one."""

    def compile(self, step: "Step", layouts: Mapping[str, Layout]) -> "Step":
        """As `Runtime.compile`. `layouts` is for the changed state and the outputs that are cut."""

    def on_each_device(
        self, function: PerDevice, arguments: Sequence[Laid], results: Sequence[Layout]
    ) -> Sequence[Tensor]:
        """Within a step: every device applies the function to its own blocks, and to no others."""

    def wait(self) -> None:
        """Until the steps that were started have ended."""

    def bytes_held(self, tensor: Tensor) -> list[int]:
        """By each device, measured by reading its block back."""


class OneDevice:
    """The grid of a runtime that does not shard."""

    replicas = copies = shards = 1

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    def put(self, blocks: Sequence[Tensor], layout: Layout) -> Tensor:
        (whole,) = blocks
        return self._runtime.put({"": whole}, split=False)[""]

    def fetch(self, tensor: Tensor) -> Tensor:
        return self._runtime.fetch(tensor)

    def fetch_overtaken(self, tensor: Tensor) -> Tensor:
        return self.fetch(tensor)

    def compile(self, step: "Step", layouts: Mapping[str, Layout]) -> "Step":
        return self._runtime.compile(step)

    def on_each_device(
        self, function: PerDevice, arguments: Sequence[Laid], results: Sequence[Layout]
    ) -> Sequence[Tensor]:
        return function(*(tensor for tensor, _ in arguments))

    def wait(self) -> None:
        pass

    def bytes_held(self, tensor: Tensor) -> list[int]:
        return [tensor.nbytes]
