"""Runs the model on the grid: the embedding, one compiled block for each layer, and the head.

Every layer goes through the same program, so warm-up does not grow with depth, and it makes no
difference to the program whether a layer's weights are resident or have just arrived.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from harness.models import model
from harness.models.architecture import Architecture
from harness.models.attention import attend_with_cache
from harness.models.shapes import PAGE, Bucket, Shapes
from harness.runtime.grid import REPLICAS, SHARDS, Grid, Layout
from harness.runtime.protocol import Tensors
from harness.serving.engine.runner import BatchRow, Logits

# Activations inside attention, and the cache: rows by replica and heads by shard.
_BY_HEAD: Layout = (REPLICAS, SHARDS)
_CACHE = {"keys": _BY_HEAD, "values": _BY_HEAD}
# What the embedding's program works out once for all layers.
_CONTEXT: dict[str, Layout] = {
    "cos_sin": (REPLICAS, None, None),
    "kv_slots": (REPLICAS,),
    "pages": (REPLICAS, None),
    "visible": (REPLICAS, None, None),
}
_HIDDEN: dict[str, Layout] = {"hidden": (REPLICAS, None)}


class ModelRunner:
    def __init__(
        self,
        grid: Grid,
        shapes: Shapes,
        architecture: Architecture,
        outer: Tensors,
        layers: Iterable[Tensors],
    ) -> None:
        self.shapes = shapes
        self.layers = layers
        self.outer = outer
        self.grid = grid
        self.architecture = architecture
        kv_width = architecture.kv_heads * architecture.head_size
        size = (shapes.spare_page + 1) * PAGE, kv_width // grid.shards
        empty = torch.zeros(size, dtype=outer["embedding"].dtype)
        self.caches = [
            {name: grid.put([empty], layout) for name, layout in _CACHE.items()}
            for _ in range(self.architecture.layers)
        ]
        angles = model.rotary_angles(self.architecture, torch.arange(shapes.context))
        cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1)
        self._start = self.outer | {"cos_sin": grid.put([cos_sin], (None,) * 3)}
        self._embed = grid.compile(self._embed_step, _HIDDEN | _CONTEXT)
        self._block = grid.compile(self._block_step, _HIDDEN | _CACHE)
        self._head = grid.compile(self._head_step, {})
        self._fork = grid.compile(self._fork_step, _CACHE)

    def warm_up(self, beat: Callable[[], None]) -> None:
        """Compile every program, on rows of padding. One layer stands for all."""
        # Twice, because lazy tracing tells a block's result from the embedding's.
        first = [next(iter(self.layers))] * 2
        for shape in self.shapes.buckets:
            hidden = self._forward(shape, {}, first)
            self._logits(hidden, None)
            if shape.tokens > 1:
                self._logits(hidden, [0] * self.shapes.replicas)
            beat()
        self.copy_page(0, self.shapes.spare_page, self.shapes.spare_page)

    def run(self, rows: Sequence[BatchRow]) -> list[Logits]:
        replicas = [row.replica for row in rows]
        shape = self.shapes.fitting(
            max(map(replicas.count, set(replicas))),
            max(len(row.tokens) for row in rows),
            max(row.start + len(row.tokens) for row in rows),
        )
        placed = {(row.replica, replicas[:i].count(row.replica)): row for i, row in enumerate(rows)}
        hidden = self._forward(shape, placed, self.layers)
        wanted = max(row.wanted for row in rows)
        if not wanted:
            self.grid.wait()
            return [np.empty((0, self.architecture.vocabulary), np.float32) for _ in rows]
        if wanted == 1 and shape.tokens > 1:
            lasts = {row.replica: len(row.tokens) - 1 for row in rows}
            logits = self._logits(hidden, [lasts.get(c, 0) for c in range(self.shapes.replicas)])
            return [logits[row.replica, : row.wanted] for row in rows]
        logits = self._logits(hidden, None)
        ends = [number * shape.tokens + len(row.tokens) for (_, number), row in placed.items()]
        return [logits[r.replica, end - r.wanted : end] for r, end in zip(rows, ends, strict=True)]

    def copy_page(self, replica: int, source: int, target: int) -> None:
        pages = np.full((self.shapes.replicas, 2, 1), self.shapes.spare_page)
        pages[replica, :, 0] = source, target
        inputs = {"kv_slots": self._put(pages * PAGE + np.arange(PAGE))}
        for cache in self.caches:
            self._fork(cache, inputs)

    def _forward(
        self, shape: Bucket, rows: dict[tuple[int, int], BatchRow], layers: Iterable[Tensors]
    ) -> Tensor:
        """`rows` is by replica and by number within it. The rest of the batch is padding."""
        batch, spare = (self.shapes.replicas, shape.rows), self.shapes.spare_page
        # For each token: its id, its position, and its KV slot in the cache.
        tokens = np.tile([0, 0, spare * PAGE], (*batch, shape.tokens, 1))
        pages = np.full((*batch, shape.pages), spare)
        for at, row in rows.items():
            pages[at] = row.pages[: shape.pages]
            positions = row.start + np.arange(len(row.tokens))
            kv_slots = pages[at][positions // PAGE] * PAGE + positions % PAGE
            tokens[at][: len(kv_slots)] = np.stack([row.tokens, positions, kv_slots], axis=1)
            tokens[at][len(kv_slots) :, 1] = positions[-1]
        inputs = {"pages": self._put(pages)}
        inputs |= self._embed(self._start, {"tokens": self._put(tokens), **inputs})
        for weights, cache in zip(layers, self.caches, strict=False):
            state = weights | cache
            inputs |= self._block(state, inputs)
            cache.update({name: state[name] for name in _CACHE})
        return inputs["hidden"]

    def _logits(self, hidden: Tensor, picks: list[int] | None) -> Logits:
        """Return [replicas, tokens, vocabulary], for all tokens or for each replica's pick."""
        inputs = {"hidden": hidden}
        if picks:
            inputs["picks"] = self._put(np.array(picks)[:, None])
        logits = self.grid.fetch(self._head(self.outer, inputs)["logits"]).numpy()
        return logits.reshape(self.shapes.replicas, -1, logits.shape[-1])[
            ..., : self.architecture.vocabulary
        ]

    def _put(self, by_replica: np.ndarray) -> Tensor:
        layout = (REPLICAS,) + (None,) * (by_replica.ndim - 2)
        return self.grid.put(list(torch.from_numpy(by_replica)), layout)

    def _embed_step(self, state: Tensors, inputs: Tensors) -> Tensors:
        tokens, positions, kv_slots = inputs["tokens"].unbind(-1)
        everywhere = torch.arange(inputs["pages"].shape[1] * PAGE, device=tokens.device)
        return {
            "hidden": model.embed(self.architecture, state, tokens.flatten(), positions.flatten()),
            "cos_sin": state["cos_sin"].index_select(0, positions.flatten()),
            "kv_slots": kv_slots.flatten(),
            "visible": everywhere <= positions[..., None],
        }

    def _block_step(self, state: Tensors, inputs: Tensors) -> Tensors:
        def attend(*projections: Tensor) -> Tensor:
            by_head = [(t, _BY_HEAD) for t in (*projections, state["keys"], state["values"])]
            context = [(inputs[name], layout) for name, layout in _CONTEXT.items()]
            mixed, *caches = self.grid.on_each_device(
                attend_with_cache, by_head + context, [_BY_HEAD] * 3
            )
            _update_cache(state, caches)
            return mixed

        return {"hidden": model.block(self.architecture, state, inputs["hidden"], attend)}

    def _head_step(self, state: Tensors, inputs: Tensors) -> Tensors:
        hidden = inputs["hidden"]
        if "picks" in inputs:
            (hidden,) = self.grid.on_each_device(
                lambda own, pick: [own.index_select(0, pick)],
                [(hidden, _HIDDEN["hidden"]), (inputs["picks"], (REPLICAS,))],
                [_HIDDEN["hidden"]],
            )
        return {"logits": model.head(self.architecture, state, hidden)}

    def _fork_step(self, state: Tensors, inputs: Tensors) -> Tensors:
        def fork(kv_slots: Tensor, *caches: Tensor) -> list[Tensor]:
            return [c.index_copy_(0, kv_slots[1], c.index_select(0, kv_slots[0])) for c in caches]

        arguments = [
            (inputs["kv_slots"], (REPLICAS, None)),
            *((state[n], _BY_HEAD) for n in _CACHE),
        ]
        _update_cache(state, self.grid.on_each_device(fork, arguments, [_BY_HEAD] * 2))
        return {}


def _update_cache(state: Tensors, caches: Sequence[Tensor]) -> None:
    """A sharded grid has changed each device's block, and not yet the whole."""
    for name, cache in zip(_CACHE, caches, strict=True):
        if cache is not state[name]:
            state[name].copy_(cache)
