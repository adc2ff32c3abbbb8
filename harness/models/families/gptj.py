"""GPT-J: attention and the MLP side by side, behind one LayerNorm."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import AliasChoices, Field

from harness.models.architecture import Architecture
from harness.models.families.base import Attention, Family, Ops, Values, mlp, self_attention
from harness.models.families.keys import (
    Few,
    ModelKeys,
    Positive,
    Size,
    TokenIds,
    activation,
    head_size,
    rotary_size,
)


class _GptjKeys(ModelKeys):
    model_type: str
    vocab_size: Size = 50400
    n_positions: Size = Field(
        2048, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    n_embd: Size = Field(4096, validation_alias=AliasChoices("hidden_size", "n_embd"))
    n_layer: Few = Field(28, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_head: Few = Field(16, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    rotary_dim: Size = 64
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    bos_token_id: int | None = 50256
    eos_token_id: TokenIds = 50256


class Gptj(Family[Architecture]):
    name = "GPT-J"
    words: ClassVar[Mapping[str, str]] = {
        "embedding": "transformer.wte.weight",
        "layers": "transformer.h",
        "attention_norm": "ln_1",
        "query": "attn.q_proj",
        "key": "attn.k_proj",
        "value": "attn.v_proj",
        "output": "attn.out_proj",
        "up": "mlp.fc_in",
        "down": "mlp.fc_out",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    }

    def describe(self, config: dict[str, Any]) -> Architecture:
        keys = _GptjKeys.model_validate(config)
        return Architecture(
            family=keys.model_type,
            layers=keys.n_layer,
            width=keys.n_embd,
            heads=keys.n_head,
            mlp_width=keys.n_inner or 4 * keys.n_embd,
            context=keys.n_positions,
            rotary_size=rotary_size(keys.rotary_dim, head_size(keys.n_embd, keys.n_head)),
            activation=activation(keys.activation_function),
            norm_epsilon=keys.layer_norm_epsilon,
            **keys.vocabulary(),
        )

    def block(self, model: Architecture, ops: Ops, hidden: Values, attend: Attention) -> Values:
        normed = ops.layer_norm("attention_norm", hidden)
        return hidden + (self_attention(ops, normed, attend) + mlp(ops, normed))
