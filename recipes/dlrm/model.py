"""DLRM above the embedding lookup, as a function of its weights.

B samples, T tables, D the embedding width, F = T + 1 vectors.
"""

import torch
from torch import Tensor
from torch.nn import functional

from harness.runtime.protocol import Tensors
from recipes.dlrm.interaction import pairwise
from recipes.dlrm.spec import Model

TABLE = "table"


def logits(model: Model, weights: Tensors, dense: Tensor, pooled_BTD: Tensor) -> Tensor:
    """Before the sigmoid, one for each sample."""
    bottom_BD = _mlp(weights, "bottom", len(model.bottom) - 1, dense).relu()
    vectors_BFD = torch.cat([bottom_BD.unsqueeze(1), pooled_BTD], dim=1)
    if model.interaction == "cat":
        joined = vectors_BFD.flatten(1)
    else:
        joined = torch.cat([bottom_BD, pairwise(vectors_BFD, model.self_interaction)], dim=1)
    return _mlp(weights, "top", len(model.top), joined).squeeze(1)


def losses(kind: str, logits: Tensor, labels: Tensor) -> Tensor:
    if kind == "mse":
        return (logits.sigmoid() - labels) ** 2
    return functional.softplus(logits) - logits * labels


def _mlp(weights: Tensors, name: str, layers: int, values: Tensor) -> Tensor:
    """Weights are [in, out]. The last layer's activation is the caller's."""
    for layer in range(layers):
        values = values.relu() if layer else values
        values = values @ weights[f"{name}.{layer}.weight"] + weights[f"{name}.{layer}.bias"]
    return values
