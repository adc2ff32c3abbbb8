"""The chips of a TPU slice, from its name."""

from harness.preflight.facts.chips import GENERATIONS, ChipGeneration
from harness.preflight.topology import whole_number

_GCLOUD_NAMES = {"v5litepod": "v5e", "tpu7x": "7x"}


def read_slice(name: str) -> tuple[ChipGeneration, int]:
    """Return its chip and its number of devices. Raises `ValueError` for any other name."""
    kind, _, count = name.lower().partition("-")
    generation, size = GENERATIONS.get(_GCLOUD_NAMES.get(kind, kind)), whole_number(count)
    if not generation or not size or size % generation.counted_per_chip:
        raise ValueError(
            f"{name} is not a slice such as v3-8 or v5e-4. Known chips: {', '.join(GENERATIONS)}"
        )
    return generation, size // generation.counted_per_chip * generation.devices_per_chip
