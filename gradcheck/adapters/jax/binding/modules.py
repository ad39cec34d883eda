"""The modules of flax and equinox: their weights, their names, and other values in their place.

Neither library is imported unless the user has done so. An nnx module holds variables, which can be
assigned to. An equinox module and a bound linen module hold plain arrays. Each such array is then
a variable by its identity, and the module's attributes are replaced while the function runs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from gradcheck.frameworks.modules import Modules, module_of, with_module

_NNX, _LINEN, _EQUINOX = "flax.nnx", "flax.linen", "equinox"


def classes_named(name: str, *libraries: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(library), name, None) for library in libraries)
    return tuple(filter(None, found))


def nnx_variable_classes() -> tuple[type, ...]:
    return classes_named("Variable", _NNX)


def is_nnx_variable(value: Any) -> bool:
    return issubclass(type(value), nnx_variable_classes())


def is_nnx_parameter(value: Any) -> bool:
    return issubclass(type(value), classes_named("Param", _NNX))


def is_module_of(library: str, value: Any) -> bool:
    return issubclass(type(value), classes_named("Module", library))


def is_nnx_module(value: Any) -> bool:
    return is_module_of(_NNX, value)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.numpy.inexact)


def named_variables(module: Any) -> list[tuple[str, Any]]:
    """All the variables of an nnx module, or the arrays that training would change in another."""
    if is_nnx_module(module):
        nodes = sys.modules[_NNX].iter_graph(module)
        return [(".".join(map(str, path)), node) for path, node in nodes if is_nnx_variable(node)]
    if is_module_of(_EQUINOX, module):
        pairs = jax.tree.leaves_with_path(module)
        named = [(jax.tree_util.keystr(path).lstrip("."), leaf) for path, leaf in pairs]
    elif module.scope is None:  # a linen module that is not bound
        return []
    else:
        pairs = jax.tree.leaves_with_path(module.variables.get("params", {}))
        named = [(jax.tree_util.keystr(path, simple=True, separator="."), a) for path, a in pairs]
    return [(name, array) for name, array in named if _is_float_array(array)]


@contextmanager
def holding(module: Any, change: Callable[[Any], Any]) -> Iterator[None]:
    """For a while, an equinox or linen module holds `change(array)` for each of its own arrays."""
    attributes = vars(module)
    before = attributes.copy()
    if is_module_of(_EQUINOX, module):
        after = {name: _changed(value, change) for name, value in before.items()}
    elif module.scope is None:
        after = before
    else:  # a new scope also keeps the run from changing the user's variables and counters
        unbound, variables = module.unbind()
        options = {"rngs": module.scope.rngs, "mutable": module.scope.mutable}
        after = vars(unbound.bind(jax.tree.map(change, variables), **options))
    try:
        attributes.clear()
        attributes.update(after)
        yield
    finally:
        attributes.clear()
        attributes.update(before)


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A module inside stays the same object, and is changed in its own turn."""
    leaves, structure = jax.tree.flatten(value, lambda part: is_module_of(_EQUINOX, part))
    return structure.unflatten(map(change, leaves)) if any(map(_is_float_array, leaves)) else value


class JaxModules(Modules):
    """Those of nnx, linen and equinox."""

    @property
    def classes(self) -> tuple[type, ...]:
        return classes_named("Module", _NNX, _LINEN, _EQUINOX)

    def stays_whole(self, module: Any) -> bool:
        """An equinox module among the arguments is a pytree like any other."""
        return not is_module_of(_EQUINOX, module)

    def weights_of(self, module: Any) -> list[Any]:
        variables = (variable for _, variable in named_variables(module))
        return [v for v in variables if is_nnx_parameter(v) or not is_nnx_variable(v)]

    def in_type(self, fn: Any, dtype: str) -> Any:
        module = module_of(fn)
        if not (is_nnx_module(module) or is_module_of(_EQUINOX, module)):
            return fn

        def cast(leaf: Any) -> Any:
            is_real = _is_float_array(leaf) and not jax.numpy.iscomplexobj(leaf)
            return leaf.astype(dtype) if is_real else leaf

        if isinstance(fn, self.classes):  # as is a bound method of equinox
            return jax.tree.map(cast, fn)
        return with_module(fn, jax.tree.map(cast, module))

    def in_float32(self, fn: Any) -> Any:
        return self.in_type(fn, "float32")
