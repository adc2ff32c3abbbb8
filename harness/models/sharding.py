"""Which axis of each weight is sharded over the devices of one replica."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatch

# A pattern of canonical names, and the axis. Any other weight is whole on every device.
# A block's first matrices are split by output and its last by input, so that devices exchange
# nothing in between. These are the tensors that all families have, and a family may add its own.
RULES = {
    "embedding": 0,
    "query.*": -1,
    "key.*": -1,
    "value.*": -1,
    "output.weight": 0,
    "up.*": -1,
    "down.weight": 0,
    "head.*": -1,
}


def shard_axes(names: Collection[str], rules: Mapping[str, int] = RULES) -> dict[str, int]:
    """A rule that matches nothing fails, since its weights would be replicated in silence."""
    axes: dict[str, int] = {}
    for pattern, axis in rules.items():
        if not (matches := [name for name in names if fnmatch(name, pattern)]):
            raise ValueError(f"The sharding rule {pattern} matches none of {', '.join(names)}.")
        axes |= dict.fromkeys(matches, axis)
    return axes
