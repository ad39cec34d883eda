"""Sparse tensors in which every entry is specified."""

from __future__ import annotations

from typing import Any

import torch

from gradcheck.adapters.torch.binding.tensors import TorchTensors


def with_every_entry(tensor: Any) -> Any:
    """A sparse tensor that needs a gradient, with its zeros specified too. Any other as it is."""
    if tensor.layout == torch.strided or tensor.is_mkldnn or not tensor.requires_grad:
        return tensor
    dense = tensor.detach().to_dense()
    places = torch.arange(1, dense.numel() + 1, device=dense.device).view(dense.shape)
    if tensor.is_sparse:
        pattern = places.to_sparse(tensor.sparse_dim())
    else:
        has_blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        start = tensor.ndim - tensor.dense_dim() - 1
        blocks = tuple(tensor.values().shape[start : start + 2]) if has_blocks else None
        pattern = places.to_sparse(
            layout=tensor.layout, blocksize=blocks, dense_dim=tensor.dense_dim()
        )
    values = dense.flatten()[pattern.values() - 1]
    return TorchTensors().with_values(pattern, values).requires_grad_()
