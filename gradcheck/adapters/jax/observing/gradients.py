"""The functions that a JAX loop differentiates, as losses of an optimizer's weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from gradcheck.adapters.jax import failures
from gradcheck.adapters.jax.binding.tensors import is_inexact
from gradcheck.observing.events import Loss, Weight


class Repeatable:
    """A function that is being differentiated, in a form that can be called again.

    Most are pure, and are simply called again. One that `nnx.grad` has made works only once, so its
    first call is traced, and that jaxpr then stands in for it.
    """

    def __init__(self, function: Callable[..., Any], primals: Any) -> None:
        self._function, self._primals, self.once = function, primals, function
        try:
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*primals)
        except TypeError:  # Python branches on a value, as it may where nothing is jitted
            return
        run, structure = jaxpr_as_fun(jaxpr), jax.tree.structure(shapes)
        self.once = lambda *given: structure.unflatten(run(*jax.tree.leaves(given)))

    @functools.cached_property
    def again(self) -> Callable[..., Any]:
        """Ask for it only once the first call has returned."""
        try:
            jax.eval_shape(lambda *given: self._function(*given), *self._primals)
        except failures.cannot_run():
            return self.once
        return self._function


@dataclass(eq=False)
class Pullback:
    """One call of `jax.grad` or its kind."""

    function: Repeatable
    primals: list[Any]  # the leaves of its arguments
    structure: Any
    has_aux: bool
    cotangent: Any
    seen: Loss  # all that is known of it, but for which optimizer's weights
    is_matched: bool = False  # some optimizer's weights fit its primals
    taken: set[int] = field(default_factory=set)  # the primals that an optimizer has had

    def places_of(self, gradients: Sequence[Any], parameters: Sequence[Any]) -> list[int] | None:
        """Where an optimizer's weights lie among the primals.

        They are the very same arrays, unless the loop has cast or moved them. Then shapes decide.
        """
        own = {id(primal): k for k, primal in enumerate(self.primals)}
        if parameters and all(id(parameter) in own for parameter in parameters):
            same = [own[id(parameter)] for parameter in parameters]
            return same if self.taken.isdisjoint(same) else None
        shapes, wanted = list(map(jnp.shape, self.primals)), list(map(jnp.shape, gradients))
        for start in range(len(shapes) - len(wanted) + 1):
            places = range(start, start + len(wanted))
            if shapes[start : places.stop] == wanted and self.taken.isdisjoint(places):
                return list(places)
        return None

    def holds(self, parameters: Sequence[Any], places: list[int]) -> bool:
        pairs = zip(places, parameters, strict=False)
        return bool(parameters) and all(self.primals[k] is parameter for k, parameter in pairs)

    def as_loss(self, weights: list[Weight], places: list[int]) -> Loss:
        def loss(*moved: Any) -> Any:
            __tracebackhide__ = True
            given = dict(zip(places, moved, strict=True))
            leaves = [given.get(k, primal) for k, primal in enumerate(self.primals)]
            outputs = self.function.again(*self.structure.unflatten(leaves))
            return total(outputs[0] if self.has_aux else outputs, self.cotangent, self.seen.scale)

        arguments = {w: self.primals[k] for w, k in zip(weights, places, strict=True)}
        return replace(self.seen, function=loss, reached=set(weights), arguments=arguments)


def total(outputs: Any, cotangent: Any, scale: float) -> Any:
    """The scalar whose gradient a pullback takes, without its loss scale."""
    pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(cotangent), strict=True)
    first, *rest = (jnp.sum(y * u).real for y, u in pairs if is_inexact(y))
    return sum(rest, first) if scale == 1 else sum(rest, first) / scale
