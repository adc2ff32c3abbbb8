"""Rotary embedding, and attention over the KV cache."""

import torch
from torch import Tensor

from harness.models.shapes import PAGE


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    partners = heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return heads * cos + partners * sin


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

    query               [rows * tokens, heads * head size]
    key, value          [rows * tokens, KV heads * head size]
    keys, values        [all pages * PAGE, KV heads * head size]: the cache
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
        own = cache.view(-1, PAGE, cache.shape[-1]).index_select(0, pages.flatten())
        grouped = own.view(rows, positions, -1, 1, size).float()
        return grouped.expand(-1, -1, -1, width // cache.shape[-1], -1).flatten(2, 3)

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
