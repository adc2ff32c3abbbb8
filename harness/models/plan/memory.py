"""The memory that the engine will take, from the model's sizes alone."""

from dataclasses import dataclass
from math import prod

from harness.models.architecture import Architecture, Shape
from harness.models.shapes import PAGE, Shapes, pages_for
from harness.models.sharding import cut_axes
from harness.models.weights.stored import FLOAT_BYTES
from harness.preflight.checks.resources import PROCESS_BYTES

_FLOAT = FLOAT_BYTES["float32"]
# With offload, one layer runs while the next arrives.
_VISITING_LAYERS = 2
# Host memory of the compiler, and of the programs for one batch shape.
_COMPILER_BYTES = 150_000_000
_BUCKET_BYTES = 10_000_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The recipe's keys of the same names, with no default left open."""

    devices: int
    tensor_parallel: int
    dtype: str
    quantize: str | None = None
    offload: str | None = None
    slots: int
    context: int
    prefill_chunk: int

    @property
    def copies(self) -> int:
        return self.devices // self.tensor_parallel

    @property
    def shapes(self) -> Shapes:
        slots = -(-self.slots // self.copies)
        return Shapes(slots=slots, context=self.context, chunk=self.prefill_chunk)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """In bytes."""

    devices: int
    # On each device. Headroom is for the temporaries of the largest step.
    weights: int
    cache: int
    headroom: int
    # On the host: offloaded layers, the compiled programs, and the tensor being loaded.
    host_weights: int
    programs: int
    loading: int
    disk: int

    @property
    def device(self) -> int:
        return self.weights + self.cache + self.headroom

    def beside_devices(self, *, on_cpu: bool) -> int:
        """Loading is over before the first step, so on CPU it can use the devices' headroom."""
        lent = self.devices * self.headroom if on_cpu else 0
        return self.host_weights + self.programs + max(0, self.loading - lent)

    def host(self, *, on_cpu: bool) -> int:
        """All of the worker process. CPU devices live in it."""
        own = PROCESS_BYTES + self.beside_devices(on_cpu=on_cpu)
        return own + (self.devices * self.device if on_cpu else 0)


def plan_memory(model: Architecture, settings: Settings) -> Plan:
    element, shards, shapes = FLOAT_BYTES[settings.dtype], settings.tensor_parallel, settings.shapes
    outer = sum(map(prod, _blocks(model, model.outer_shapes(), shards).values())) * element
    resident = min(_VISITING_LAYERS, model.layers) if settings.offload else model.layers
    all_layers = model.layers * _layer_bytes(model, settings, shards=1)
    positions = (shapes.spare_page + 1) * PAGE
    largest = max(map(prod, (model.outer_shapes() | model.layer_shapes()).values()))
    return Plan(
        devices=settings.devices,
        weights=outer + resident * _layer_bytes(model, settings, shards),
        cache=2 * model.layers * positions * model.width // shards * element,
        headroom=_step_bytes(model, settings),
        host_weights=all_layers if settings.offload == "cpu" else 0,
        programs=_COMPILER_BYTES + len(shapes.buckets) * _BUCKET_BYTES,
        loading=largest * element,
        disk=all_layers if settings.offload == "disk" else 0,
    )


def _blocks(model: Architecture, shapes: dict[str, Shape], shards: int) -> dict[str, Shape]:
    """What one device holds of each tensor."""
    axes = cut_axes(model.outer_shapes() | model.layer_shapes())
    blocks = {}
    for name, shape in shapes.items():
        sizes = list(shape)
        # The engine joins heads and head size into one axis.
        if name.startswith(("query", "key", "value")):
            sizes[-2:] = [model.width]
        elif name == "output.weight":
            sizes[:2] = [model.width]
        if name in axes:
            sizes[axes[name]] = -(-sizes[axes[name]] // shards)
        blocks[name] = tuple(sizes)
    return blocks


def _layer_bytes(model: Architecture, settings: Settings, shards: int) -> int:
    return sum(
        prod(block) + block[1] * _FLOAT
        if settings.quantize and len(block) == 2
        else prod(block) * FLOAT_BYTES[settings.dtype]
        for block in _blocks(model, model.layer_shapes(), shards).values()
    )


def _step_bytes(model: Architecture, settings: Settings) -> int:
    """A block and the head are separate programs. Each widens its narrow weights to fp32."""
    shards, rows = settings.tensor_parallel, settings.shapes.slots
    tokens, positions = max(rows, settings.prefill_chunk), pages_for(settings.context) * PAGE
    narrow = settings.dtype != "float32"
    history = 2 * rows * positions * model.width
    scores = 2 * tokens * positions * model.heads
    block = history + scores + tokens * (4 * model.width + 2 * model.mlp_width)
    if narrow or settings.quantize:
        block += sum(map(prod, model.layer_shapes().values()))
    head = (2 * tokens + (model.width if narrow else 0)) * model.vocabulary
    return max(block, head) // shards * _FLOAT
