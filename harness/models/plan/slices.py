"""The devices of a TPU slice, from its name."""

from harness.placement import Placement
from harness.preflight.facts.chips import GENERATIONS
from harness.preflight.topology import whole_number

_GCLOUD_NAMES = {"v5litepod": "v5e", "tpu7x": "7x"}
# Larger slices are pods.
_CHIPS_ON_ONE_HOST = {"v5e": (1, 4, 8), "v6e": (1, 4, 8)}
_USUAL_CHIPS = (4,)


def place_on(name: str) -> Placement:
    """Raises `ValueError` for a name that is not a slice of one host."""
    kind, _, count = name.lower().partition("-")
    generation, size = GENERATIONS.get(_GCLOUD_NAMES.get(kind, kind)), whole_number(count)
    if not generation or not size:
        raise ValueError(
            f"{name} is not a slice such as v3-8 or v5e-4. Known chips: {', '.join(GENERATIONS)}"
        )
    offered = _CHIPS_ON_ONE_HOST.get(generation.name, _USUAL_CHIPS)
    sizes = [chips * generation.counted_per_chip for chips in offered]
    if size not in sizes:
        names = ", ".join(f"{kind}-{size}" for size in sizes)
        raise ValueError(f"{name} is not a slice of one host, which serving needs: {names}")
    return Placement(
        device="tpu",
        reason=f"recipe.plan_for={name}",
        devices=size // generation.counted_per_chip * generation.devices_per_chip,
        processes=1,
        chip=generation.name,
        device_memory=generation.device_memory,
    )
