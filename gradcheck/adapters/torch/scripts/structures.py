"""Leaves a drawn example where it is, and takes any move back onto its structure."""

from __future__ import annotations

from typing import Any

import torch


def project(value: Any, structure: str) -> Any:
    if structure == "unit":
        return value / torch.sqrt((value * value.conj()).sum(-1, keepdim=True))
    if structure == "simplex":
        return value.abs() / value.abs().sum(-1, keepdim=True)
    return value.sort().values if structure == "sorted" else (value + value.mH) / 2
