"""The dot interaction. B samples, F vectors of width D, P pairs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def pairwise(vectors_BFD: Tensor, diagonal: bool) -> Tensor:
    """Products from below the diagonal, row by row: (1,0), (2,0), (2,1) and so on."""
    if vectors_BFD.requires_grad:
        return _Pairwise.apply(vectors_BFD, diagonal)
    count = vectors_BFD.shape[1]
    rows, columns = np.tril_indices(count, 0 if diagonal else -1)
    places_P = torch.tensor(rows * count + columns, dtype=torch.int32).to(vectors_BFD.device)
    return (vectors_BFD @ vectors_BFD.transpose(1, 2)).flatten(1).index_select(1, places_P)


class _Pairwise(torch.autograd.Function):
    """Autograd's own backward is a scatter and two products. This is a gather and one product."""

    @staticmethod
    def forward(context: Any, vectors_BFD: Tensor, diagonal: bool) -> Tensor:
        context.save_for_backward(vectors_BFD)
        context.diagonal = diagonal
        return pairwise(vectors_BFD.detach(), diagonal)

    @staticmethod
    def backward(context: Any, gradient_BP: Tensor) -> tuple[Tensor, None]:
        (vectors_BFD,) = context.saved_tensors
        count, device = vectors_BFD.shape[1], vectors_BFD.device
        rows, columns = np.tril_indices(count, 0 if context.diagonal else -1)
        pair_FF, uses_FF = np.zeros((count, count), np.int32), np.zeros((count, count), np.float32)
        for place in ((rows, columns), (columns, rows)):
            pair_FF[place] = np.arange(len(rows))
            uses_FF[place] += 1
        symmetric = gradient_BP.index_select(1, torch.from_numpy(pair_FF.ravel()).to(device))
        symmetric_BFF = symmetric.view(-1, count, count) * torch.from_numpy(uses_FF).to(device)
        return symmetric_BFF @ vectors_BFD, None
