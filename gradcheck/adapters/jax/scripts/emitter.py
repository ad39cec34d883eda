"""Writes JAX's objects and derivatives as source."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from gradcheck.adapters.jax import private
from gradcheck.adapters.jax.binding.tensors import is_key, numbers_of
from gradcheck.errors import UsageError
from gradcheck.frameworks.emitter import Dialect, Emitter
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.keras.layers import is_keras_variable

_HELPERS = """\
def tensor(array):
    return jnp.asarray(array)


def numbers(tensor):
    return np.asarray(tensor)


def shift(sources, k, change):
    sources[k] += change
"""
_REVERSE = """\
    pull = jax.vjp(function, own)[1]  # its complex gradients are conjugated
    return [g.conj() for g in pull([u.conj() for u in vectors])[0]]
"""
_FORWARD = """\
    return jax.jvp(function, [own], [vectors])[1]
"""


class JaxEmitter(Emitter):
    aliases = {"jax": "jax", "jax.numpy": "jnp"}
    namespaces = ("jnp", "jax", "jax.nn", "jax.lax", "jax.random", "jnp.linalg", "jnp.fft")
    dialect = Dialect(_HELPERS, _REVERSE, _FORWARD, {"jit": "@jax.jit"})

    def __init__(self, state: Any, prefer_imports: bool = False, reserved: str = "") -> None:
        super().__init__(state, prefer_imports, reserved + " pull")
        if state.in_64_bits:
            self._lines.append('jax.config.update("jax_enable_x64", True)')

    def source_of_leaf(self, leaf: Leaf) -> str:
        return f"tensor({self.expression(leaf.value)})"

    def start_of_call(self, leaves: list[Leaf]) -> str:
        weights = [(k, leaf.variable) for k, leaf in enumerate(leaves) if leaf.variable is not None]
        if not all(is_keras_variable(variable) for _, variable in weights):
            raise UsageError(
                "no script can be written for the weights of a flax or equinox module: `blame` "
                "names the faulty rule, so check that alone"
            )
        return "".join(f"    {self.expression(v)}.assign(sources[{k}])\n" for k, v in weights)

    def _own_plain(self, value: Any) -> str | None:
        if isinstance(value, jax.ShapeDtypeStruct):
            return "jax.ShapeDtypeStruct" + self.expression((value.shape, np.dtype(value.dtype)))
        if not isinstance(value, jax.Array):
            return None
        numbers = self._array(numbers_of(value))
        if is_key(value):
            return f"jax.random.wrap_key_data({numbers}, impl={str(jax.random.key_impl(value))!r})"
        return f"jnp.asarray({numbers})"

    def _own_object(self, value: Any, hint: str) -> str | None:
        if (body := private.custom_gradient_body(value)) is not None:
            return self._assign(value, hint, f"jax.custom_gradient({self.expression(body, hint)})")
        if isinstance(value, jax.custom_vjp | jax.custom_jvp):
            return self._custom(value, hint)
        if (made := private.transformation_of(value)) is not None:
            name, function, options = made
            parts = f"{self.expression(function, hint)}, **{self.expression(options)}"
            return self._assign(value, hint, f"jax.{name}({parts})")
        return None

    def _custom(self, value: Any, hint: str) -> str:
        """Its rules come last, since they call it."""
        parts = f"{self.expression(value.fun, hint)}, nondiff_argnums={value.nondiff_argnums}"
        name = self._assign(value, hint, f"jax.{type(value).__name__}({parts})")
        reverse = isinstance(value, jax.custom_vjp)
        rules = ", ".join(map(self.expression, (value.fwd, value.bwd) if reverse else [value.jvp]))
        method = "defvjp" if reverse else "defjvp"
        self._lines.append(f"{name}.{method}({rules}, symbolic_zeros={value.symbolic_zeros})")
        return name
