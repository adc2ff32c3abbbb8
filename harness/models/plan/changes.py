"""The smallest change of settings with which a model fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from harness.models.architecture import Architecture
from harness.models.plan.memory import Plan, Settings, plan_memory

Change = dict[str, Any]

_SHORTEST_CONTEXT = 256


def smallest_change(
    model: Architecture, settings: Settings, fits: Callable[[Plan], bool]
) -> Change | None:
    """Empty if it fits as it is, and None if nothing helps.

    A key is changed only if those before it cannot make it fit, and then as little as possible.
    The order is by what is given up: nothing, some precision, throughput, more precision, most of
    the speed, and at last the long prompts, which would be refused.
    """
    options: dict[str, list[Any]] = {
        "tensor_parallel": [
            split for split in model.splits(settings.devices) if split > settings.tensor_parallel
        ],
        "dtype": ["bfloat16"] if settings.dtype == "float32" else [],
        "slots": list(_halves(settings.slots, 1)),
        "quantize": [] if settings.quantize else ["int8"],
        "offload": {None: ["cpu", "disk"], "cpu": ["disk"]}.get(settings.offload, []),
        "context": list(_halves(settings.context, _SHORTEST_CONTEXT)),
    }
    keys = list(reversed(options))
    for values in product(*([None, *options[key]] for key in keys)):
        change = {key: value for key, value in zip(keys, values, strict=True) if value}
        if fits(plan_memory(model, replace(settings, **change))):
            return dict(reversed(change.items()))
    return None


def as_arguments(change: Change) -> str:
    return " ".join(f"recipe.{key}={value}" for key, value in change.items())


def _halves(size: int, least: int) -> Iterator[int]:
    while (size := size // 2) >= least:
        yield size
