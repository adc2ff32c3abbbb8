"""The sizes of what a device stores and exchanges for a table. The preflight reads them too."""

import math
from dataclasses import dataclass

# Row numbers are int32, which a TPU handles natively. The margin is for padding.
MOST_ROWS = 2**31 - 2**20
# A TPU pads the last dimension of an array to a multiple of this.
LANES = 128
# XLA pairs the buffers that a step gives up with its results by their size. If two table-sized
# ones cross, both are copied at every step. These many lines set them apart, even once tiled.
_SPARE_LINES = 1024
_BYTES = 4
# How far above its mean a bucket may fill in one round, in standard deviations.
_DEVIATIONS = 4


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


@dataclass(frozen=True)
class TableLayout:
    """Rows are dealt like cards: row `i` is local row `i // devices` of device `i % devices`.

    A device keeps its rows in *lines*. If `tiled`, a line has as many rows as fit in a TPU's
    lanes, and else one. Rows of one number are kept as a vector.
    """

    width: int
    tiled: bool
    spare_lines: int = 0

    @property
    def per_line(self) -> int:
        return max(1, LANES // self.width) if self.tiled and self.width > 1 else 1

    @property
    def line_shape(self) -> tuple[int, ...]:
        if self.width == 1:
            return ()
        return (round_up(self.width, LANES) if self.tiled else self.width,)

    def block_rows(self, rows: int, devices: int) -> int:
        """A device's rows, padded so that it can send each device whole lines of them."""
        return round_up(-(-rows // devices), devices * self.per_line)

    def block_shape(self, rows: int, devices: int) -> tuple[int, ...]:
        lines = self.block_rows(rows, devices) // self.per_line
        return lines + self.spare_lines, *self.line_shape

    def block_bytes(self, rows: int, devices: int) -> int:
        return math.prod(self.block_shape(rows, devices)) * _BYTES

    def capacity(self, ids: int, devices: int) -> int:
        """How many distinct rows a device with `ids` ids may ask of each device in one round."""
        mean = ids / devices
        likely = math.ceil(mean + _DEVIATIONS * math.sqrt(mean))
        return round_up(max(1, min(ids, likely)), self.per_line)

    def round_bytes(self, ids: int, devices: int) -> int:
        """What a device sends in one round of a lookup and one of its update."""
        capacity = self.capacity(ids, devices)
        # Beside the rows go their numbers, the next one that waits, and the owner's limit.
        bucket = capacity // self.per_line * math.prod(self.line_shape) + capacity + 2
        return 2 * devices * bucket * _BYTES


def layouts_for(optimizer: str, width: int, tiled: bool) -> dict[str, TableLayout]:
    """Of the table, and of what the optimiser keeps for each row."""
    layouts = {"table": TableLayout(width, tiled)}
    if optimizer != "sgd":
        layouts["squares"] = TableLayout(
            width if optimizer == "adagrad" else 1, tiled, _SPARE_LINES
        )
        layouts["slots"] = TableLayout(1, tiled, 2 * _SPARE_LINES)
    return layouts
