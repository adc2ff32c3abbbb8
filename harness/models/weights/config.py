"""From a model's config.json to its `Architecture`. A key left out has transformers' default."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from harness.errors import InputError
from harness.models.architecture import Activation, Architecture

CONFIG = "config.json"
# CodeGen's fused attention matrix is in this many blocks. No config key records it.
CODEGEN_BLOCKS = 4
# The index of a model with a thousand layers is a hundredth of this.
MOST_JSON_BYTES = 100_000_000

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

Size = Annotated[int, Field(ge=1, lt=2**31)]
Few = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
TokenId = Annotated[int, Field(ge=0)]


class _Keys(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class _GptjKeys(_Keys):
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
    tie_word_embeddings: bool = False
    bos_token_id: TokenId | None = 50256
    eos_token_id: TokenId | list[TokenId] | None = 50256


class _Rope(_Keys):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None


class _NeoxKeys(_Keys):
    vocab_size: Size = 50432
    max_position_embeddings: Size = 2048
    hidden_size: Size = 6144
    num_hidden_layers: Few = 44
    num_attention_heads: Few = 64
    intermediate_size: Size = 24576
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-5
    use_parallel_residual: bool = True
    attention_bias: bool = True
    tie_word_embeddings: bool = False
    # transformers 4 writes the first three of these, and transformers 5 the last.
    rotary_pct: Positive = 0.25
    rotary_emb_base: Positive = 10000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    bos_token_id: TokenId | None = 0
    eos_token_id: TokenId | list[TokenId] | None = 2


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MOST_JSON_BYTES:
            raise ValueError(f"it is over {MOST_JSON_BYTES:,} bytes")
        keys = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from error
    if not isinstance(keys, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return keys


def read_architecture(folder: Path | str) -> Architecture:
    """Raises `InputError` for another architecture, or an option that would change the results."""
    path = Path(folder, CONFIG)
    keys = read_json(path)
    try:
        return _describe(keys)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]} is {first['input']!r:.60}. {first['msg']}"
        raise InputError(f"{path}: {problem}.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from error


def _describe(keys: dict[str, Any]) -> Architecture:
    family = keys.get("model_type")
    if family == "gpt_neox":
        model = _neox(_NeoxKeys.model_validate(keys))
    elif family in ("gptj", "codegen"):
        model = _gptj(_GptjKeys.model_validate(keys), codegen=family == "codegen")
    else:
        found = "missing" if family is None else f"{family!r:.60}"
        raise ValueError(f"model_type is {found}, and only gptj, codegen and gpt_neox are served")
    # CodeGen2 calls itself codegen, but its own code lays the attention matrix out differently.
    if family == "codegen" and "auto_map" in keys:
        raise ValueError(
            "auto_map names model code of its own, as CodeGen2 does, so the layout of its fused "
            "attention matrix is unknown. Only the first CodeGen is served"
        )
    if keys.get("quantization_config"):
        raise ValueError(
            "it has a quantization_config. Use the original weights, with recipe.quantize=int8"
        )
    if model.width % model.heads:
        raise ValueError(f"a width of {model.width} does not divide into {model.heads} heads")
    if family == "codegen" and model.heads % CODEGEN_BLOCKS:
        raise ValueError(f"CodeGen needs a multiple of {CODEGEN_BLOCKS} heads, not {model.heads}")
    if model.rotary_size % 2 or not 0 < model.rotary_size <= model.head_size:
        raise ValueError(
            f"the rotary size is {model.rotary_size}, and must be even and from 2 to the head "
            f"size, {model.head_size}"
        )
    return model


def _gptj(keys: _GptjKeys, *, codegen: bool) -> Architecture:
    return Architecture(
        family="codegen" if codegen else "gptj",
        layers=keys.n_layer,
        width=keys.n_embd,
        heads=keys.n_head,
        mlp_width=keys.n_inner or 4 * keys.n_embd,
        vocabulary=keys.vocab_size,
        context=keys.n_positions,
        rotary_size=keys.rotary_dim,
        activation=_activation(keys.activation_function),
        norm_epsilon=keys.layer_norm_epsilon,
        tied_head=keys.tie_word_embeddings,
        **_special_ids(keys),
    )


def _neox(keys: _NeoxKeys) -> Architecture:
    rope = keys.rope_scaling or keys.rope_parameters or _Rope()
    if rope.rope_type != "default":
        raise ValueError(f"rotary scaling of type {rope.rope_type!r:.60} is not implemented")
    head_size = keys.hidden_size // keys.num_attention_heads
    return Architecture(
        family="gpt_neox",
        layers=keys.num_hidden_layers,
        width=keys.hidden_size,
        heads=keys.num_attention_heads,
        mlp_width=keys.intermediate_size,
        vocabulary=keys.vocab_size,
        context=keys.max_position_embeddings,
        rotary_size=int(head_size * min(rope.partial_rotary_factor or keys.rotary_pct, 2)),
        rotary_base=rope.rope_theta or keys.rotary_emb_base,
        activation=_activation(keys.hidden_act),
        norm_epsilon=keys.layer_norm_eps,
        mlp_norm=True,
        parallel_residual=keys.use_parallel_residual,
        attention_bias=keys.attention_bias,
        head_bias=False,
        tied_head=keys.tie_word_embeddings,
        **_special_ids(keys),
    )


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r:.60} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _special_ids(keys: _GptjKeys | _NeoxKeys) -> dict[str, Any]:
    """Small models often keep the default ids, which lie outside their vocabulary."""
    bos, eos = keys.bos_token_id, keys.eos_token_id
    ends = [eos] if isinstance(eos, int) else eos or []
    return {
        "bos_id": bos if bos is not None and bos < keys.vocab_size else None,
        "eos_ids": tuple(end for end in ends if end < keys.vocab_size),
    }


def gptj_config(model: Architecture) -> dict[str, Any]:
    """Return the config.json with which transformers builds a GPT-J or a CodeGen as a GPT-J."""
    return {
        "model_type": "gptj",
        "architectures": ["GPTJForCausalLM"],
        "vocab_size": model.vocabulary,
        "n_positions": model.context,
        "n_embd": model.width,
        "n_layer": model.layers,
        "n_head": model.heads,
        "n_inner": model.mlp_width,
        "rotary_dim": model.rotary_size,
        "activation_function": "gelu_new" if model.activation == "gelu_tanh" else model.activation,
        "layer_norm_epsilon": model.norm_epsilon,
        "tie_word_embeddings": False,
        "bos_token_id": model.bos_id,
        "eos_token_id": model.eos_ids[0] if len(model.eos_ids) == 1 else [*model.eos_ids] or None,
    }
