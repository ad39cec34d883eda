"""Leaves a drawn example where it is, and takes any move back onto its structure."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp


def project(value: Any, structure: str) -> Any:
    if structure == "unit":
        return value / jnp.sqrt((value * jnp.conj(value)).sum(-1, keepdims=True))
    if structure == "simplex":
        return jnp.abs(value) / jnp.abs(value).sum(-1, keepdims=True)
    return jnp.sort(value) if structure == "sorted" else (value + jnp.conj(value).mT) / 2
