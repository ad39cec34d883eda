"""The arguments of a training step, call after call."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras.models import Batch
from gradcheck.frameworks.loading import owner, part_of_tensorflow
from gradcheck.frameworks.modules import entry_of, is_module
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.signatures import argument_names

Arguments = tuple[list[Any], dict[str, Any]]


def is_loader(value: Any) -> bool:
    """Whether it gives batches, as a `DataLoader` or a dataset does."""
    if models.is_dataset(value):
        return True
    is_data = hasattr(value, "shape") or isinstance(value, Mapping | list | tuple | str | bytes)
    return isinstance(value, Iterable) and not is_data and not is_module(value)


def _batches_of(loader: Any) -> Iterator[Any]:
    """Epoch after epoch."""
    if isinstance(loader, Iterator):
        raise UsageError("x is an iterator, which would lose a batch: pass next(x), unpacked")
    while True:
        batches = iter(loader)
        if (first := next(batches, None)) is None:
            raise UsageError("x is a dataset with no batch in it: pass one that has some")
        yield first
        yield from batches


def for_a_model(model: Any, batch: Batch, framework: Framework) -> Iterator[Batch]:
    if not is_loader(batch[0]):
        return itertools.repeat(as_fit_takes(batch, model, framework))
    if any(part is not None for part in batch[1:]):
        raise UsageError("x is a dataset, which holds the targets too: pass no y or weights")
    return (as_fit_takes(models.unpacked(b), model, framework) for b in _batches_of(batch[0]))


def as_fit_takes(batch: Batch, model: Any, framework: Framework) -> Batch:
    x, y, weights = (_tensors(part, framework, models.type_of_data(model)) for part in batch)
    return x, y, weights


def for_a_function(step: Any, given: Arguments, framework: Framework) -> Iterator[Arguments]:
    """A loader among the arguments is replaced by its next batch."""
    args, kwargs = given

    def converted(value: Any) -> Any:
        return value if framework.passes_weights else _tensors(value, framework, None)

    if (place := next((k for k, each in enumerate(args) if is_loader(each)), None)) is None:
        argument_names(step, len(args), list(kwargs))
        yield from itertools.repeat((list(map(converted, args)), converted(kwargs)))
        return
    before, after = (list(map(converted, part)) for part in (args[:place], args[place + 1 :]))
    for batch in map(converted, _batches_of(args[place])):
        ways: list[Arguments] = [([*before, batch, *after], kwargs)]
        if isinstance(batch, list | tuple):
            ways.insert(0, ([*before, *batch, *after], kwargs))
        elif isinstance(batch, Mapping):
            ways.insert(
                0 if _takes_keywords(step, batch) else 1, (before + after, {**batch, **kwargs})
            )
        fitting = next((way for way in ways if _fits(step, way)), ways[0])
        argument_names(step, len(fitting[0]), list(fitting[1]))
        yield fitting


def _signature(step: Any) -> inspect.Signature:
    return inspect.signature(entry_of(step))


def _takes_keywords(step: Any, batch: Mapping[Any, Any]) -> bool:
    return batch.keys() <= _signature(step).parameters.keys()


def _fits(step: Any, arguments: Arguments) -> bool:
    try:
        _signature(step).bind(*arguments[0], **arguments[1])
    except TypeError:
        return False
    return True


def _tensors(nest: Any, framework: Framework, dtype: str | None) -> Any:
    """With a `dtype`, that of a Keras model, floats are cast to it as `fit` casts them."""

    def one(value: Any) -> Any:
        is_own = owner(value) is framework
        if is_own and dtype and nests.is_float(value) and nests.dtype_of(value) != dtype:
            cast = nests.to_numpy(framework.values_of(value)).astype(dtype)
            return framework.with_values(value, framework.tensor(cast))
        if is_own or not hasattr(value, "__array__"):
            return value
        array = np.array(nests.to_numpy(value))
        array = array[:, None] if hasattr(value, "to_frame") else array  # a pandas series
        return framework.tensor(array.astype(dtype) if dtype and array.dtype.kind == "f" else array)

    def mapped(item: Any) -> Any:
        if hasattr(item, "tocoo"):
            if framework.name != "tensorflow":
                return one(item.toarray())
            entries, sparse = item.tocoo(), part_of_tensorflow("", "tensorflow", "autodiff").sparse
            rows = np.stack([entries.row, entries.col], 1).astype("int64")
            return sparse(rows, one(entries.data), entries.shape)
        if type(item) is dict:
            return {key: mapped(part) for key, part in item.items()}
        if type(item) in (list, tuple):
            return type(item)(map(mapped, item))
        if hasattr(item, "__array__") or owner(item) is framework:
            return one(item)
        holds_arrays = any(isinstance(leaf, np.ndarray) for leaf in nests.leaves_of_any(item))
        return nests.map_leaves(lambda _, leaf: one(leaf), item, "") if holds_arrays else item

    is_numbers = bool(dtype) and isinstance(nest, list) and bool(nest)
    is_numbers = is_numbers and all(map(np.isscalar, nests.leaves_of_any(nest)))
    return mapped(np.array(nest) if is_numbers else nest)
