"""A task's state on the devices. Split tensors move in pieces, so no second copy ever exists."""

import math
from collections.abc import Callable, Iterator
from itertools import starmap

import torch
from torch import Tensor

from harness.runtime.protocol import Runtime, Step, Tensors
from harness.training.restore import SavedRows
from harness.training.task import InitialState, Rows

PIECE_BYTES = 16 << 20


class DeviceState:
    def __init__(self, runtime: Runtime, initial: InitialState, alive: Callable[[], None]) -> None:
        """`alive` is called after each piece of a long transfer."""
        self.rows = {name: item for name, item in initial.items() if isinstance(item, Rows)}
        whole = {name: item for name, item in initial.items() if isinstance(item, Tensor)}
        self.whole = list(whole)
        self.tensors = runtime.put({n: t.detach() for n, t in whole.items()}, split=False)
        self._split = {name: _Split(runtime, rows, alive) for name, rows in self.rows.items()}
        for name, split in self._split.items():
            self.tensors[name] = split.make()
        self._runtime = runtime

    def fetch_whole(self, names: list[str] | None = None) -> Tensors:
        return {name: self._runtime.fetch(self.tensors[name]) for name in names or self.whole}

    def whole_in_pieces(self) -> list[list[str]]:
        """The names of the whole tensors, in groups of up to a piece or of one larger tensor."""
        groups: list[list[str]] = [[]]
        filled = 0
        for name in self.whole:
            size = self.tensors[name].numel() * self.tensors[name].element_size()
            if filled and filled + size > PIECE_BYTES:
                groups.append([])
                filled = 0
            groups[-1].append(name)
            filled += size
        return groups

    def fetch_rows(
        self, name: str, in_step: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Tensor]]:
        """This rank's rows in pieces, each with the number of its first row.

        Ranks may have unequal numbers of pieces, but all call `in_step` equally often between them.
        """
        return self._split[name].read(self.tensors[name], in_step)

    def compile_fetches(self) -> None:
        """So that a save, whenever it comes, compiles nothing."""
        for name, split in self._split.items():
            if self.rows[name].saved and not split.fits_one_piece:
                split.read_piece(self.tensors[name], 0)


class _Split:
    def __init__(self, runtime: Runtime, rows: Rows, alive: Callable[[], None]) -> None:
        self._runtime = runtime
        self._rows = rows
        self._alive = alive
        self._count, *self._row_shape = rows.shape
        self._block = -(-self._count // runtime.devices)
        row_bytes = math.prod(self._row_shape) * rows.dtype.itemsize
        self._piece = min(self._block, max(1, PIECE_BYTES // row_bytes))
        self.fits_one_piece = self._piece == self._block
        self._write: Step = runtime.compile(self._write_step, split={"all", "written"})
        self._read: Step = runtime.compile(self._read_step, split={"piece"})

    def make(self) -> Tensor:
        runtime = self._runtime
        pieces = self._host_pieces()
        if self.fits_one_piece:
            return runtime.put({"all": next(pieces)}, split=True)["all"]
        state = {"all": runtime.zeros((self._block, *self._row_shape), self._rows.dtype)}
        for start in self._starts() if self._rows.initial else ():
            piece = runtime.put({"piece": next(pieces)}, split=True)
            # Waiting for a result keeps the pieces from piling up ahead of the device.
            runtime.fetch(self._write(state, piece | self._positions(start))["written"], True)
            self._alive()
        return state["all"]

    def read(self, tensor: Tensor, in_step: Callable[[], None]) -> Iterator[tuple[int, Tensor]]:
        done = 0
        for start in self._starts():
            pieces = self.read_piece(tensor, start)
            for block, piece in zip(self._runtime.blocks, pieces, strict=True):
                first = block * self._block + done
                if first < self._count:
                    yield first, piece[done - start :][: self._count - first]
            done = start + self._piece
            in_step()
            self._alive()

    def read_piece(self, tensor: Tensor, start: int) -> Tensor:
        if not self.fits_one_piece:
            tensor = self._read({"all": tensor}, self._positions(start))["piece"]
        return self._runtime.fetch(tensor, split=True).view(-1, self._piece, *self._row_shape)

    def _starts(self) -> list[int]:
        """Within a block. The last piece overlaps the one before, so that all have one shape."""
        last = self._block - self._piece
        return [*range(0, last, self._piece), last]

    def _positions(self, start: int) -> Tensors:
        positions = torch.arange(start, start + self._piece, dtype=torch.int32)
        return self._runtime.put({"positions": positions.repeat(len(self._runtime.blocks))}, True)

    def _host_pieces(self) -> Iterator[Tensor]:
        """The first value of this rank's blocks, at each of `_starts`."""
        rows, size = self._rows, self._piece
        firsts = [[b * self._block + at for b in self._runtime.blocks] for at in self._starts()]
        spans = [(f, min(f + size, self._count)) for row in firsts for f in row if f < self._count]
        values: Iterator[Tensor] | None = None
        if isinstance(rows.initial, SavedRows):
            values = rows.initial.stream(spans)
        elif rows.initial:
            values = starmap(rows.initial, spans)
        for row in firsts:
            piece = torch.empty((len(row), size, *self._row_shape), dtype=rows.dtype)
            for target, first in zip(piece, row, strict=True):
                filled = min(size, self._count - first) if values and first < self._count else 0
                if values and filled:
                    target[:filled] = next(values)
                target[filled:] = 0
            yield piece.flatten(0, 1)

    def _write_step(self, state: Tensors, inputs: Tensors) -> Tensors:
        def write(block: Tensor, positions: Tensor, piece: Tensor) -> Tensor:
            return block.index_put_((positions,), piece)

        arguments = state["all"], inputs["positions"], inputs["piece"]
        state["all"].copy_(self._runtime.on_each_block(write, *arguments))
        return {"written": inputs["positions"] + 1}

    def _read_step(self, state: Tensors, inputs: Tensors) -> Tensors:
        def read(block: Tensor, positions: Tensor) -> Tensor:
            return block.index_select(0, positions)

        return {"piece": self._runtime.on_each_block(read, state["all"], inputs["positions"])}
