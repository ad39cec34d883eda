"""A training step and its loss. Each framework says how its steps and optimizers run."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras.models import Batch
from gradcheck.frameworks.keras.optimizers import Updates
from gradcheck.frameworks.loading import owner
from gradcheck.frameworks.signatures import argument_names, name_of

if TYPE_CHECKING:
    from gradcheck.frameworks.protocol import Framework

Loss = Callable[..., Any]  # of x, y and the sample weights


class Training(ABC):
    """Runs a user's training step with its optimizers held back, and runs the loss alone."""

    ways: tuple[bool, ...] = (False,)  # the values of `in_a_graph` to try
    replicas = 1

    def __init__(
        self, framework: Framework, step: Any, batch: Batch, loss: Callable[[], Any] | None
    ) -> None:
        __tracebackhide__ = True
        self.framework, self.step, self.name, self.own_loss = framework, step, name_of(step), loss
        self.model: Any = step if models.is_model(step) else None
        self.batch = self._as_batch(batch)
        self.loss: Loss | None = None
        if self.model is not None:
            self.loss = functools.partial(models.compiled_loss, self.model)
        elif self.batch[2] is not None:
            raise UsageError("sample_weight is for a Keras model: put it into x or y")
        else:
            argument_names(step, 1 + (self.batch[1] is not None))
        self.in_a_graph = False  # as `fit` runs it; eagerly, more can be seen and held
        self.shrink = 1.0  # by which a dynamic loss scale has backed off
        self.weights: list[Any] = []  # that a function may assign to by hand
        self.unused: list[str] = []  # the trainable weights that neither loss nor step reads
        self.latest = self._new_updates()

    @abstractmethod
    def _new_updates(self) -> Updates: ...

    @abstractmethod
    def _train_step(self) -> None:
        """Of a Keras model."""

    def prepared(self) -> AbstractContextManager[Any]:
        """Around all of a check."""
        return nullcontext()

    def _running(self, key: Any, action: Callable[[], Any]) -> Any:
        """`key` tells the loss and the step apart."""
        __tracebackhide__ = True
        return action()

    def _shards(self) -> list[Batch]:
        """The parts of the batch whose mean loss the step descends."""
        return [self._fresh_batch()]

    def _sparse(self, rows: Any, values: Any, shape: Any) -> Any:
        """The tensor for a matrix of SciPy's, whose entries stand in `rows` of two indices."""
        dense = np.zeros(shape, nests.dtype_of(values))
        np.add.at(dense, tuple(rows.T), nests.to_numpy(values))
        return self.framework.tensor(dense)

    def _as_batch(self, batch: Batch) -> Batch:
        """Tensors, as `fit` would make them. Of a dataset, the first batch."""
        if isinstance(x := batch[0], Iterator):
            raise UsageError("x is an iterator, which would lose a batch: pass next(x), unpacked")
        many = isinstance(x, Iterable) and not hasattr(x, "shape")
        if models.is_dataset(x) or many and not isinstance(x, Mapping | list | tuple):
            if any(part is not None for part in batch[1:]):
                raise UsageError(
                    "x is a dataset, which holds the targets too: pass no y or weights"
                )
            if (first := next(iter(x), None)) is None:
                raise UsageError("x is a dataset with no batch in it: pass one that has some")
            batch = unpacked(first)
        x, y, weights = map(self._tensors, batch)
        return x, y, weights

    def _tensors(self, nest: Any) -> Any:
        dtype = None if self.model is None else models.type_of_data(self.model)

        def one(_: str, value: Any) -> Any:
            if owner(value) is self.framework or not hasattr(value, "__array__"):
                return value
            array = np.array(nests.to_numpy(value))
            array = array[:, None] if hasattr(value, "to_frame") else array  # a pandas series
            narrowed = array.astype(dtype) if dtype and array.dtype.kind == "f" else array
            return self.framework.tensor(narrowed)

        def mapped(item: Any) -> Any:
            if hasattr(item, "tocoo"):
                entries = item.tocoo()
                rows = np.stack([entries.row, entries.col], 1).astype("int64")
                return self._sparse(rows, one("", entries.data), entries.shape)
            if isinstance(item, dict):
                return {key: mapped(part) for key, part in item.items()}
            if type(item) in (list, tuple):
                return type(item)(map(mapped, item))
            return one("", item) if hasattr(item, "__array__") else nests.map_leaves(one, item, "")

        numbers = isinstance(nest, list) and bool(nest and dtype)
        numbers = numbers and all(np.isscalar(leaf) for _, leaf in nests.leaves(nest, ""))
        return mapped(np.array(nest) if numbers else nest)

    def _fresh_batch(self) -> Batch:
        return self.batch

    @property
    def examples(self) -> int | None:
        shapes: Iterator[Any] = (
            getattr(part, "shape", ()) for _, part in nests.leaves(self.batch, "")
        )
        return next((int(shape[0]) for shape in shapes if len(shape)), None)

    @property
    def returns_its_loss(self) -> bool:
        return self.model is None and self.own_loss is None

    def objective(self) -> Any:
        __tracebackhide__ = True
        if self.returns_its_loss:
            return self.updates()[0]
        return self._running(self.own_loss or self.loss, self._loss)

    def _loss(self) -> Any:
        __tracebackhide__ = True
        if self.own_loss is not None:
            return self._total(self.own_loss(), "loss")
        assert self.loss is not None
        first, *rest = (self._total(self.loss(*part), "compute_loss") for part in self._shards())
        return sum(rest, first) / (1 + len(rest)) if rest else first

    def updates(self) -> tuple[Any, dict[int, Any]]:
        """The loss, if the step is to return it, and what it applies to each variable, by its id.

        The optimizers never run, so their state and the weights stay as they are.
        """
        __tracebackhide__ = True
        found: tuple[Any, dict[int, Any]] = self._running(("step", self.shrink), self._updates)
        return found

    def _updates(self) -> tuple[Any, dict[int, Any]]:
        __tracebackhide__ = True
        self.latest = updates = self._new_updates()
        with updates.taken(self.weights if self.model is None else None):
            if self.model is None:
                returned = self.step(*self._fresh_batch()[: 1 + (self.batch[1] is not None)])
            else:
                with models.without_new_metrics(self.model):
                    self._train_step()
        return self._returned_loss(returned) if self.returns_its_loss else None, updates.totals()

    @contextmanager
    def with_loss(self, loss: Loss) -> Iterator[None]:
        own, self.loss = self.loss, loss
        try:
            yield
        finally:
            self.loss = own

    def _is_a_loss(self, value: Any) -> bool:
        return owner(value) is self.framework and nests.is_float(value)

    def _total(self, value: Any, source: str) -> Any:
        if not self._is_a_loss(value):
            raise UsageError(f"{source} returns a {type(value).__name__}: return a float tensor")
        return self.framework.total(value)

    def _returned_loss(self, returned: Any) -> Any:
        """What a step returns, or of several things the first, or the one named "loss"."""
        if isinstance(returned, Mapping):
            only = next(iter(returned.values())) if len(returned) == 1 else None
            returned = returned.get("loss", only)
        loss = returned[0] if isinstance(returned, list | tuple) and returned else returned
        if not self._is_a_loss(loss := self.latest.tensor_behind(loss)):
            raise UsageError(
                f"the step returns no loss, but a {type(loss).__name__}: return the loss as a "
                "float tensor, or pass as `loss` a function with no arguments that computes it"
            )
        return self.framework.total(loss)


def unpacked(data: Any) -> Batch:
    if not isinstance(data, list | tuple):
        return data, None, None
    if not 0 < len(data) <= 3:
        raise UsageError(f"a batch has {len(data)} parts: give x, (x, y) or (x, y, sample_weight)")
    x, y, weights = [*data, None, None][:3]
    return x, y, weights
