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
from harness.models.shapes import PAGE
from harness.runtime.protocol import Tensors

# From queries, keys and values before rotation, each [tokens, heads * head size], to the same.
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


def embed(weights: Tensors, tokens: Tensor) -> Tensor:
    return weights["embedding"].index_select(0, tokens).float()


def block(model: Architecture, weights: Tensors, hidden: Tensor, attend: Attention) -> Tensor:
    normed = _norm(model, weights, "attention_norm", hidden)
    mixed = attend(*(_linear(weights, name, normed) for name in ("query", "key", "value")))
    attended = _linear(weights, "output", mixed)
    if model.mlp_norm:
        source = hidden if model.parallel_residual else hidden + attended
        normed = _norm(model, weights, "mlp_norm", source)
    expanded = _ACTIVATIONS[model.activation](_linear(weights, "up", normed))
    return hidden + (attended + _linear(weights, "down", expanded))


def head(model: Architecture, weights: Tensors, hidden: Tensor) -> Tensor:
    return _linear(weights, "head", _norm(model, weights, "final_norm", hidden))


def rotary_angles(model: Architecture, positions: Tensor) -> Tensor:
    """Return [..., head size]: negative for the first of a pair, 0 for unrotated entries."""
    exponents = torch.arange(0, model.rotary_size, 2) / model.rotary_size
    speeds = 1.0 / model.rotary_base**exponents
    pairs = torch.stack([-speeds, speeds], dim=1).flatten()
    return positions[..., None] * functional.pad(pairs, (0, model.head_size - model.rotary_size))


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    partners = heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return heads * cos + partners * sin


def _linear(weights: Tensors, name: str, values: Tensor) -> Tensor:
    values = values @ weights[f"{name}.weight"].float()
    if (scale := weights.get(f"{name}.scale")) is not None:
        values = values * scale
    bias = weights.get(f"{name}.bias")
    return values if bias is None else values + bias.float()


def _norm(model: Architecture, weights: Tensors, name: str, values: Tensor) -> Tensor:
    centred = values - values.mean(-1, keepdim=True)
    normed = centred * ((centred * centred).mean(-1, keepdim=True) + model.norm_epsilon).rsqrt()
    return normed * weights[f"{name}.weight"].float() + weights[f"{name}.bias"].float()


def attend_with_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: Tensor,
    kv_slots: Tensor,
    pages: Tensor,
    visible: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Write the new keys and values to the cache, then attend. Returns the result and the cache.

    query, key, value   [rows * tokens, heads * head size]
    keys, values        [all pages * PAGE, heads * head size]: the cache
    cos_sin               [rows * tokens, 2, head size]: cosine and sine of the rotary angles
    kv_slots               [rows * tokens]: where in the cache each token goes
    pages               [rows, pages]: where each row's positions are
    visible             [rows, tokens, pages * PAGE]
    """
    rows, tokens, positions = visible.shape
    size, width = cos_sin.shape[-1], query.shape[-1]
    query, key = (
        rotate(part.view(rows * tokens, -1, size), cos_sin[:, :1], cos_sin[:, 1:])
        for part in (query, key)
    )
    keys.index_copy_(0, kv_slots, key.flatten(1).to(keys.dtype))
    values.index_copy_(0, kv_slots, value.to(values.dtype))

    def history(cache: Tensor) -> Tensor:
        own = cache.view(-1, PAGE, width).index_select(0, pages.flatten())
        return own.view(rows, positions, -1, size).float()

    query = query.view(rows, tokens, -1, size) * size**-0.5
    # A slot's last user may have left NaNs behind, which a weight of 0 would not cancel.
    seen = torch.where(visible[:, -1, :, None, None], history(values), 0)
    if tokens == 1:
        # A matmul would transpose the history first, which takes twice as long for one token.
        scores = (query * history(keys)).sum(-1)
        shares = torch.where(visible[:, 0, :, None], scores, -torch.inf).softmax(1)
        mixed = (shares[..., None] * seen).sum(1)
    else:
        scores = query.transpose(1, 2) @ history(keys).permute(0, 2, 3, 1)
        shares = torch.where(visible[:, None], scores, -torch.inf).softmax(-1)
        mixed = (shares @ seen.transpose(1, 2)).transpose(1, 2)
    return mixed.reshape(rows * tokens, width), keys, values
