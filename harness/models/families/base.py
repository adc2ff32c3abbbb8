"""What a family defines: its config, its tensors' names and order, its sharding and its network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from harness.models.architecture import PROJECTIONS, Architecture
from harness.models.sharding import RULES, shard_axes

Model = TypeVar("Model", bound=Architecture)
# A torch tensor with a row for each token.
Values: TypeAlias = Any
# From queries [tokens, heads * head size], and keys and values [tokens, KV heads * head size], all
# before rotation, to [tokens, heads * head size].
Attention = Callable[[Values, Values, Values], Values]


class Ops(Protocol):
    """What a network is made of. `name` is a canonical module, whose weights the op uses."""

    def lookup(self, name: str, ids: Values) -> Values: ...
    def linear(self, name: str, values: Values) -> Values: ...
    def layer_norm(self, name: str, values: Values) -> Values: ...
    def rms_norm(self, name: str, values: Values) -> Values: ...
    def activate(self, values: Values) -> Values: ...


class Family(ABC, Generic[Model]):
    name: ClassVar[str]
    # What checkpoints have for each word of a canonical name.
    words: ClassVar[Mapping[str, str]]
    # Whether checkpoints hold query, key and value in one matrix.
    fused: ClassVar[bool] = False
    sharding: ClassVar[Mapping[str, int]] = RULES

    @abstractmethod
    def describe(self, config: dict[str, Any]) -> Model:
        """Read config.json. Raises `ValueError` for an option that would change the results."""

    def rows(self, model: Model, module: str) -> np.ndarray | None:
        """Return the stored row for each of a module's outputs, or None if they are in order.

        For query, key and value, the shape is [heads, head size].
        """
        if module not in PROJECTIONS:
            return None
        heads = model.heads if module == "query" else model.kv_heads
        return np.arange(heads * model.head_size).reshape(heads, -1)

    def shard_axes(self, model: Model) -> dict[str, int]:
        return shard_axes(model.outer_shapes() | model.layer_shapes(), self.sharding)

    def embed(self, model: Model, ops: Ops, tokens: Values, positions: Values) -> Values:
        return ops.lookup("embedding", tokens)

    @abstractmethod
    def block(self, model: Model, ops: Ops, hidden: Values, attend: Attention) -> Values: ...

    def head(self, model: Model, ops: Ops, hidden: Values) -> Values:
        return ops.linear("head", ops.layer_norm("final_norm", hidden))


def self_attention(ops: Ops, values: Values, attend: Attention) -> Values:
    return ops.linear("output", attend(*(ops.linear(name, values) for name in PROJECTIONS)))


def mlp(ops: Ops, values: Values) -> Values:
    return ops.linear("down", ops.activate(ops.linear("up", values)))


def paired_halves(model: Architecture) -> np.ndarray:
    """Return the order of a head's entries in which entry i is beside entry i + half.

    Most checkpoints rotate those two together, and the engine rotates neighbours. The same order
    in queries and keys keeps their product.
    """
    pairs = np.arange(model.rotary_size).reshape(2, -1).T.flatten()
    return np.concatenate([pairs, np.arange(model.rotary_size, model.head_size)])
