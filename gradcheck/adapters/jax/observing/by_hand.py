"""Finds the new weights of a JAX step that has no optimizer."""

from __future__ import annotations

import operator
from typing import Any

import jax
import jax.numpy as jnp

from gradcheck.frameworks.state import State


def new_weights(old: list[Any], returned: Any, state: State) -> list[Any] | None:
    """The step assigns them to the variables of a module, or returns them among other things."""
    now = {id(state.saved_tensor(v)): state.held(v) for v in state.variables.values()}
    assigned = [now[id(weight)] for weight in old if id(weight) in now]
    if len(assigned) == len(old) and not all(map(operator.is_, assigned, old)):
        return assigned
    leaves = [leaf for leaf in jax.tree.leaves(returned) if hasattr(leaf, "shape")]
    runs = (leaves[k : k + len(old)] for k in range(len(leaves) - len(old) + 1))
    fitting = (run for run in runs if list(map(jnp.shape, run)) == list(map(jnp.shape, old)))

    def distance(run: list[Any]) -> float:  # a momentum has the same shapes
        return sum(float(jnp.abs(new - weight).sum()) for new, weight in zip(run, old, strict=True))

    return min(fitting, key=distance, default=None)
