"""What a user has said about the training that is to be judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradcheck.calls.selection import starts
from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.modules import is_module, weights_of
from gradcheck.frameworks.signatures import as_list
from gradcheck.observing.events import Weight
from gradcheck.text import listing

EDITED = "edited_gradients"  # the item of `intended` for all that a loop does to its gradients


@dataclass(frozen=True)
class Request:
    """`watch` gives only `intended`."""

    intended: Any = None
    seed: int = 0
    loss: Callable[[], Any] | None = None
    wrt: Any = None
    clip: Callable[[list[Any]], Any] | None = None
    # The user has handed over one step, and can say what it descends. So it must descend just that.
    holds_to_its_loss: bool = False

    def lists(self, name: str) -> bool:
        return any(isinstance(item, str) and item == name for item in as_list(self.intended))

    def chosen(self, weights: list[Weight]) -> list[Weight]:
        """Those that `wrt` names."""
        if self.wrt is None:
            return weights
        chosen = {weight for item in as_list(self.wrt) for weight in _named(item, weights)}
        if not chosen:
            raise UsageError("no weight to check: wrt is empty, or names none that the step uses")
        return [weight for weight in weights if weight in chosen]


def _named(item: Any, weights: list[Weight]) -> list[Weight]:
    if isinstance(item, str):
        if not (found := [weight for weight in weights if starts(weight.name, item)]):
            raise UsageError(
                f"wrt names {item}, which is no weight of this step: use a variable, a layer, or "
                f"the start of one of these names: {listing([weight.name for weight in weights])}"
            )
        return found
    variables = list(map(nests.unwrap, weights_of(item) if is_module(item) else [item]))
    # In JAX a weight is the array that a variable holds.
    held = [getattr(v, "get_raw_value", lambda v=v: getattr(v, "value", v))() for v in variables]
    ids = {id(each) for each in (*variables, *held)}
    return [weight for weight in weights if id(weight.variable) in ids]
