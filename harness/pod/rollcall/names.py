"""Hosts as messages name them: by index and address, since host names need not differ."""

from collections.abc import Sequence

from harness.placement import Placement

_LISTED = 8


def host_label(placement: Placement, index: int) -> str:
    if index < len(placement.hosts):
        return f"host {index} ({placement.hosts[index]})"
    return f"host {index}"


def host_labels(placement: Placement, indices: Sequence[int]) -> str:
    return listed([host_label(placement, index) for index in indices])


def listed(items: Sequence[str]) -> str:
    """`a, b and c`, cut short so that a message about a large pod stays readable."""
    if len(items) > _LISTED:
        items = [*items[:_LISTED], f"{len(items) - _LISTED:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
