"""The only uses of Keras's private API. A test guards each one."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gradcheck.settings import NARROW


def keras_global_seed() -> list[Any]:
    """The state of the generator behind `keras.random` calls with no seed, if it exists yet."""
    global_state = sys.modules.get("keras.src.backend.common.global_state")
    generator = global_state and global_state.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def optimized_variables(optimizer: Any) -> list[Any]:
    """Those that a built Keras optimizer updates when it is handed gradients alone."""
    return list(optimizer._trainable_variables)


def optimizer_for(optimizer: Any, variable: Any) -> Any:
    """The part of a `MultiOptimizer` that updates a variable; any other optimizer itself."""
    choose = getattr(optimizer, "_optimizer_map", None)
    return optimizer if choose is None else choose(variable)


def keras_mask(tensor: Any) -> Any:
    masking = sys.modules.get("keras.src.backend.common.masking")
    return masking.get_keras_mask(tensor) if masking else getattr(tensor, "_keras_mask", None)


def set_keras_mask(tensor: Any, mask: Any) -> None:
    if mask is not None:
        sys.modules["keras.src.backend.common.masking"].set_keras_mask(tensor, mask)


def carry_mask(source: Any, target: Any) -> Any:
    set_keras_mask(target, keras_mask(source))
    return target


def has_value(variable: Any) -> bool:
    """While a model is built from shapes alone, its variables have none yet."""
    return variable._value is not None


def held_value(variable: Any) -> Any:
    """Whatever scope is casting or replacing it."""
    return variable._value


def set_held_value(variable: Any, value: Any) -> None:
    variable._value = value


def sublayers(layer: Any) -> list[Any]:
    """The layer itself and every layer inside it."""
    return list(layer._flatten_layers())


def seed_states(layer: Any) -> list[Any]:
    return [generator.state for part in sublayers(layer) for generator in part._seed_generators]


@contextmanager
def keras_2_in_float32(layer: Any) -> Iterator[None]:
    """Makes a mixed-precision `tf_keras` layer compute in float32, for a while."""
    narrow = [
        (part, part.dtype_policy) for part in sublayers(layer) if part.compute_dtype in NARROW
    ]
    try:
        for part, _ in narrow:
            part._set_dtype_policy("float32")
        yield
    finally:
        for part, policy in narrow:
            part._set_dtype_policy(policy)


def copy_layer(layer: Any, widen: bool = False) -> Any:
    """The same layer with variables of its own; with `widen`, computing in float32.

    Keras's own cloning goes through `get_config`, which many custom layers cannot answer.
    """
    keras, layers = sys.modules["keras"], sublayers(layer)
    parts, pending = {}, list(layers)
    while pending:
        part = pending.pop()
        if isinstance(part, keras.Operation | keras.random.SeedGenerator) and id(part) not in parts:
            parts[id(part)] = part
            pending += vars(part).values()
            pending += [p for v in vars(part).values() if isinstance(v, list | tuple) for p in v]
    memo: dict[int, Any] = {key: object.__new__(type(part)) for key, part in parts.items()}
    for variable in (v for part in layers for v in part.variables):
        if id(variable) not in memo:
            memo[id(variable)] = twin = _copy_variable(variable, widen)
            memo[id(variable.value)] = twin.value  # a torch layer lists these too
    for part in parts.values():
        for name, value in vars(part).items():
            for_training = name in ("optimizer", "history") or name.endswith("_function")
            vars(memo[id(part)])[name] = value if for_training else _copied(value, memo)
    if not widen:
        return memo[id(layer)]
    for item in list(memo.values()):
        if isinstance(item, keras.Layer) and item.compute_dtype in NARROW:
            vars(item)["_dtype_policy"] = keras.DTypePolicy("float32")
        elif isinstance(item, keras.KerasTensor) and item.dtype in NARROW:
            item._dtype = "float32"
    return memo[id(layer)]


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """What cannot be copied, such as a module or a resource, is shared."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # each framework refuses in a way of its own
        while len(memo) > known:
            memo.popitem()
    # Keras's tracking containers do not survive copying, though their contents do.
    if isinstance(value, Mapping):
        return {key: _copied(item, memo) for key, item in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        items = [_copied(item, memo) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _copy_variable(variable: Any, widen: bool) -> Any:
    keras = sys.modules["keras"]
    dtype = "float32" if widen and variable.dtype in NARROW else variable.dtype
    twin = keras.Variable(
        lambda shape, dtype: keras.ops.copy(keras.ops.cast(variable.value, dtype)),
        variable.shape,
        dtype,
        trainable=variable.trainable,
        autocast=variable._autocast,
        aggregation=variable.aggregation,
        synchronization=variable.synchronization,
        name=variable.name,
    )
    twin._path, twin.regularizer = variable.path, variable.regularizer
    return twin
