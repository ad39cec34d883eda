"""Runs a program's ops. Its tensors are NumPy arrays, since JAX would narrow 64-bit ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradcheck.adapters.jax import failures
from gradcheck.adapters.jax.binding.tensors import in_64_bits, is_wide, numbers_of
from gradcheck.adapters.jax.recording import in_numpy
from gradcheck.adapters.jax.recording.evaluating import evaluate
from gradcheck.adapters.jax.recording.rules import vjp_of
from gradcheck.program.kernels import Run, Stack, Width
from gradcheck.program.program import Kind, Op, Trait
from gradcheck.program.stacking import entry_by_entry


class Kernels:
    outside_domain = staticmethod(failures.outside_domain)
    cannot_run = staticmethod(failures.cannot_run)
    tensor = staticmethod(np.asarray)
    numbers = staticmethod(numbers_of)

    def cast(self, tensor: Any, dtype: np.dtype[Any] | None) -> Any:
        return tensor if dtype is None or tensor.dtype == dtype else tensor.astype(dtype)

    def add(self, one: Any, other: Any) -> Any:
        return np.asarray(one + other)

    def prepare(self, op: Op, width: Width) -> Run:
        if op.name == "stop_gradient" and not op.has(Trait.STOPS):  # one of JAX's own
            return lambda tensor: [tensor]
        return op.rerun or op.attrs["equation"].runner(width)

    def run_stacked(
        self, op: Op, run: Run, moved: Sequence[Sequence[Any] | None], still: list[Any]
    ) -> Stack | None:
        if op.kind != Kind.OP or op.name not in in_numpy.ENTRYWISE:
            return None
        if any(type(tensor) is not np.ndarray or tensor.dtype.kind == "c" for tensor in still):
            return None
        found = entry_by_entry(lambda *arrays: run(*arrays)[0], moved, still, numbers_of)
        return None if found is None else Stack(found, np.asarray)

    def vjp(self, run: Run, sources: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        used, given = [u is not None for u in cotangents], [u for u in cotangents if u is not None]

        def backward(*tensors: Any) -> list[Any]:
            return vjp_of(run, [True] * len(sources), used, *tensors)

        with in_64_bits(any(is_wide(tensor.dtype) for tensor in (*sources, *given))):
            return evaluate(jax.make_jaxpr(backward)(*sources, *given), [*sources, *given])


KERNELS = Kernels()
