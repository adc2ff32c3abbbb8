"""Llama 2 and 3: RMSNorm, grouped-query attention and a gated MLP."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from harness.models.architecture import Architecture, Shape
from harness.models.families.base import (
    Attention,
    Family,
    Ops,
    Values,
    paired_halves,
    self_attention,
)
from harness.models.families.keys import (
    Few,
    Positive,
    RotaryModelKeys,
    Size,
    TokenIds,
    activation,
    head_size,
    rotary_size,
)
from harness.models.sharding import RULES


@dataclass(frozen=True, kw_only=True)
class LlamaArchitecture(Architecture):
    # The modules of a layer that have a bias.
    biased: tuple[str, ...] = ()
    # The modules that norm each head, with one weight for all heads.
    head_norms: tuple[str, ...] = ()

    def layer_shapes(self) -> dict[str, Shape]:
        width, size = self.width, self.head_size
        weights: dict[str, Shape] = {
            "attention_norm": (width,),
            "query": (width, self.heads, size),
            "key": (width, self.kv_heads, size),
            "value": (width, self.kv_heads, size),
            **dict.fromkeys(self.head_norms, (size,)),
            "output": (self.heads, size, width),
            "mlp_norm": (width,),
            "gate": (width, self.mlp_width),
            "up": (width, self.mlp_width),
            "down": (self.mlp_width, width),
        }
        shapes = {f"{name}.weight": shape for name, shape in weights.items()}
        for name in self.biased:
            shapes[f"{name}.bias"] = (width,) if name == "output" else weights[name][1:]
        return shapes

    def outer_shapes(self) -> dict[str, Shape]:
        return {
            "embedding": (self.vocabulary, self.width),
            "final_norm.weight": (self.width,),
            "head.weight": (self.width, self.vocabulary),
        }


class LlamaKeys(RotaryModelKeys):
    model_type: str
    vocab_size: Size = 32000
    max_position_embeddings: Size = 2048
    hidden_size: Size = 4096
    num_hidden_layers: Few = 32
    num_attention_heads: Few = 32
    num_key_value_heads: Few | None = None
    head_dim: Size | None = None
    intermediate_size: Size = 11008
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    bos_token_id: int | None = 1
    eos_token_id: TokenIds = 2

    def biased(self) -> tuple[str, ...]:
        attention = ("query", "key", "value", "output") if self.attention_bias else ()
        return attention + (("gate", "up", "down") if self.mlp_bias else ())

    def window(self) -> int | None:
        return None


class Llama(Family[LlamaArchitecture]):
    name = "Llama"
    words: ClassVar[Mapping[str, str]] = {
        "embedding": "model.embed_tokens.weight",
        "layers": "model.layers",
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.o_proj",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    }
    sharding: ClassVar[Mapping[str, int]] = RULES | {"gate.*": -1}
    keys: ClassVar[type[LlamaKeys]] = LlamaKeys

    def describe(self, config: dict[str, Any]) -> LlamaArchitecture:
        keys = self.keys.model_validate(config)
        heads, trained = keys.num_attention_heads, keys.max_position_embeddings
        if heads % (kv_heads := keys.num_key_value_heads or heads):
            raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads equally")
        size = keys.head_dim or head_size(keys.hidden_size, heads)
        return LlamaArchitecture(
            family=keys.model_type,
            layers=keys.num_hidden_layers,
            width=keys.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            mlp_width=keys.intermediate_size,
            context=min(trained, keys.window() or trained),
            sliding_window=keys.window(),
            rotary_size=rotary_size(size, size),
            rotary_base=keys.rope.rope_theta or keys.rope_theta,
            rotary_scaling=keys.rope.scaling(trained),
            activation=activation(keys.hidden_act),
            norm_epsilon=keys.rms_norm_eps,
            biased=keys.biased(),
            **keys.vocabulary(),
        )

    def rows(self, model: LlamaArchitecture, module: str) -> np.ndarray | None:
        if module in model.head_norms:
            return paired_halves(model)
        rows = super().rows(model, module)
        return rows if rows is None or module == "value" else rows[:, paired_halves(model)]

    def block(
        self, model: LlamaArchitecture, ops: Ops, hidden: Values, attend: Attention
    ) -> Values:
        hidden = hidden + self_attention(ops, ops.rms_norm("attention_norm", hidden), attend)
        normed = ops.rms_norm("mlp_norm", hidden)
        gated = ops.activate(ops.linear("gate", normed)) * ops.linear("up", normed)
        return hidden + ops.linear("down", gated)

    def head(self, model: LlamaArchitecture, ops: Ops, hidden: Values) -> Values:
        return ops.linear("head", ops.rms_norm("final_norm", hidden))
