"""Runs a program's ops with TensorFlow's kernels, in their own types or in wider ones."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow import failures, private
from gradcheck.adapters.tensorflow.binding import op_kinds
from gradcheck.adapters.tensorflow.binding.tape import dense
from gradcheck.adapters.tensorflow.recording.stacking import run_stacked
from gradcheck.program.kernels import Run, Width
from gradcheck.program.program import Op, Trait

_FLOATS = [
    dtype
    for dtype in (tf.float16, tf.bfloat16, tf.float32, *vars(tf.dtypes.experimental).values())
    if isinstance(dtype, tf.DType) and dtype.is_floating
]
_TYPES = {
    Width.SINGLE: dict.fromkeys(_FLOATS, tf.float32),
    Width.DOUBLE: dict.fromkeys(_FLOATS, tf.float64) | {tf.complex64: tf.complex128},
}
_COMPILED_OPS = 256


def under_xla(op_type: str, attrs: dict[str, Any], outputs: int) -> Run:
    """One op, compiled alone."""
    given = {k: v for k, v in attrs.items() if v is not None}
    return _compiled(op_type, tuple((k, _frozen(v)) for k, v in sorted(given.items())), outputs)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | np.ndarray) else value


@functools.lru_cache(_COMPILED_OPS)
def _compiled(op_type: str, attrs: tuple[tuple[str, Any], ...], outputs: int) -> Run:
    op, given = getattr(tf.raw_ops, op_type), dict(attrs)
    names, options = private.arguments_of(op_type)
    given = {k: list(v) if isinstance(v, tuple) else v for k, v in given.items() if k in options}

    @tf.function(jit_compile=True, autograph=False)
    def run(*inputs: Any) -> list[Any]:
        return list(tf.nest.flatten(op(**dict(zip(names, inputs, strict=True)), **given)))

    return run  # type: ignore[no-any-return]


def _eager_or_compiled(op_type: str, attrs: dict[str, Any], outputs: int) -> Run:
    ways = [private.op_runner(op_type, attrs, outputs)]

    def run(*inputs: Any) -> list[Any]:
        try:
            return ways[-1](*inputs)
        except (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError):
            if len(ways) > 1:
                raise
        ways.append(under_xla(op_type, attrs, outputs))
        return ways[-1](*inputs)

    return run


@functools.cache
def _as_dtype(dtype: np.dtype[Any]) -> Any:
    return tf.as_dtype(dtype)


class Kernels:
    outside_domain = staticmethod(failures.outside_domain)
    cannot_run = staticmethod(failures.cannot_run)
    tensor = staticmethod(private.eager_tensor)
    numbers = staticmethod(private.numbers_of)
    run_stacked = staticmethod(run_stacked)

    def cast(self, tensor: Any, dtype: np.dtype[Any] | None) -> Any:
        if dtype is None or (own := tensor.dtype) == (wanted := _as_dtype(dtype)):
            return tensor
        if min(own.size, wanted.size) == 1:  # float8 has next to no kernels
            return self.tensor(self.numbers(tensor).astype(dtype))
        return private.simple_op("Cast", SrcT=own, DstT=wanted)(tensor)[0]

    def add(self, one: Any, other: Any) -> Any:
        return tf.add_n([one, other])  # which adds lists too

    def prepare(self, op: Op, width: Width) -> Run:
        if op.rerun is not None:
            return op.rerun
        name, attrs, outputs = op.name, op.attrs, len(op.outputs)
        if width != Width.OWN:
            attrs = private.retyped(name, attrs, _TYPES[width])
        if op.has(Trait.COMPILED):
            return under_xla(name, attrs, outputs)
        if name.startswith(op_kinds.WINDOWED) and "Pool" not in name or _channels_first(attrs):
            return _eager_or_compiled(name, attrs, outputs)
        return private.op_runner(name, attrs, outputs)

    def vjp(self, run: Run, sources: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(sources))
            pairs = zip(run(*sources), cotangents, strict=True)
            live = [(private.identity(y), u) for y, u in pairs if u is not None]
        found = tape.gradient([y for y, _ in live], list(sources), [u for _, u in live])
        return list(map(dense, found))


def _channels_first(attrs: dict[str, Any]) -> bool:
    return tf.compat.as_str(attrs.get("data_format") or "").startswith("NC") and "ksize" in attrs


KERNELS = Kernels()
