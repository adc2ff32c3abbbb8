"""The network of GPT-J, CodeGen and GPT-NeoX, as functions of its weights.

Activations are [tokens, width] and fp32, whatever the weights are stored in, so neither attention
scores nor logits overflow or lose their last digits. A TPU still multiplies them in bf16.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from harness.models.architecture import Activation, Architecture
from harness.models.linear import linear
from harness.runtime.protocol import Tensors

# From queries [tokens, heads * head size], and keys and values [tokens, KV heads * head size], all
# before rotation, to [tokens, heads * head size].
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


def embed(model: Architecture, weights: Tensors, tokens: Tensor, positions: Tensor) -> Tensor:
    return weights["embedding"].index_select(0, tokens).float()


def block(model: Architecture, weights: Tensors, hidden: Tensor, attend: Attention) -> Tensor:
    normed = _norm(model, weights, "attention_norm", hidden)
    mixed = attend(*(linear(weights, name, normed) for name in ("query", "key", "value")))
    attended = linear(weights, "output", mixed)
    if model.mlp_norm:
        source = hidden if model.parallel_residual else hidden + attended
        normed = _norm(model, weights, "mlp_norm", source)
    expanded = _ACTIVATIONS[model.activation](linear(weights, "up", normed))
    return hidden + (attended + linear(weights, "down", expanded))


def head(model: Architecture, weights: Tensors, hidden: Tensor) -> Tensor:
    return linear(weights, "head", _norm(model, weights, "final_norm", hidden))


def rotary_angles(model: Architecture, positions: Tensor) -> Tensor:
    """Return [..., head size]: negative for the first of a pair, 0 for unrotated entries."""
    exponents = torch.arange(0, model.rotary_size, 2) / model.rotary_size
    speeds = 1.0 / model.rotary_base**exponents
    pairs = torch.stack([-speeds, speeds], dim=1).flatten()
    return positions[..., None] * functional.pad(pairs, (0, model.head_size - model.rotary_size))


def _norm(model: Architecture, weights: Tensors, name: str, values: Tensor) -> Tensor:
    centred = values - values.mean(-1, keepdim=True)
    normed = centred * ((centred * centred).mean(-1, keepdim=True) + model.norm_epsilon).rsqrt()
    return normed * weights[f"{name}.weight"].float() + weights[f"{name}.bias"].float()
