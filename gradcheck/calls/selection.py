"""Turns what a user lists in `wrt`, or in an option like it, into leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from gradcheck.calls.arguments import Arguments
from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.modules import is_module, weights_of
from gradcheck.frameworks.signatures import as_list
from gradcheck.frameworks.state import State
from gradcheck.text import listing

_SEPARATORS = ("[", ".", "/")


def starts(name: str, prefix: str) -> bool:
    """Whether `prefix` is the name, or some of its leading parts. "w" does not start "w2"."""
    rest = name.removeprefix(prefix)
    is_whole_part = not rest or rest.startswith(_SEPARATORS) or prefix.endswith(_SEPARATORS)
    return bool(prefix) and name.startswith(prefix) and is_whole_part


@dataclass(frozen=True)
class Selector:
    """The names, positions and variables of one call."""

    arguments: Arguments
    positions: Sequence[str]  # the name of each positional argument
    weights: list[Leaf]
    state: State
    new_weight: Callable[[Any], Leaf]  # for a variable that is no weight by default

    def name_for(self, item: Any) -> str | None:
        """Of an argument, from its position or from the very tensor."""
        if isinstance(item, Integral) and -len(self.positions) <= int(item) < len(self.positions):
            return self.positions[int(item)]
        given = (leaf.name for leaf in self.arguments.candidates if leaf.like is item)
        return item if isinstance(item, str) else next(given, None)

    def arguments_among(self, wanted: Any) -> list[Leaf]:
        """It refuses nothing, as the weights are not known before the first run."""
        names = filter(None, map(self.name_for, as_list(wanted)))
        return list(dict.fromkeys(leaf for name in names for leaf in self._named(name)))

    def select(self, option: str, wanted: Any, integers: bool = False) -> list[Leaf]:
        """With `integers`, naming an integer input is allowed."""
        chosen: list[Leaf] = []
        known = self.arguments.candidates + self.weights
        for item in (part for each in as_list(wanted) for part in self._parts_of(each)):
            captured = id(item) in self.state.variables and self.name_for(item) is None
            if nests.is_variable(item) or captured:
                if not nests.is_float(variable := nests.unwrap(item)):
                    raise UsageError(f"{option} holds an integer variable: list float ones only")
                matches = [leaf for leaf in known + chosen if leaf.variable is variable]
                chosen += matches or [self.new_weight(variable)]
                continue
            name = self.name_for(item)
            if name is None:
                name = repr(item) if isinstance(item, Integral) else type(item).__name__
            if matches := self._named(name):
                chosen += matches
            elif name not in self.arguments.integers:
                raise UsageError(
                    f"{option} names {name}, which is no float array or variable of this call: "
                    f"use a position below {len(self.positions)}, a variable, or the start of one "
                    f"of these names: {listing([leaf.name for leaf in known])}"
                )
            elif not integers:
                raise UsageError(
                    f"{option} names '{name}', an integer or boolean input, which has no "
                    "gradient: list float inputs only"
                )
        return list(dict.fromkeys(chosen))

    def _named(self, prefix: str) -> list[Leaf]:
        """An argument that is a module stands for the weights that are read through it."""
        for path, value in self.arguments.unusable.items():
            if starts(path, prefix):
                nests.require_usable(path, value)
        places = self.arguments.places.items()
        inputs = [leaf for leaf, names in places if any(starts(name, prefix) for name in names)]
        if inputs or prefix in self.arguments.integers:
            return inputs
        modules = (m for path, m in self.arguments.modules.items() if starts(path, prefix))
        owned = {id(nests.unwrap(weight)) for module in modules for weight in weights_of(module)}
        if owned:
            return [leaf for leaf in self.weights if id(leaf.variable) in owned]
        return [leaf for leaf in self.weights if starts(leaf.name, prefix)]

    def _parts_of(self, item: Any) -> Iterator[Any]:
        """A layer or a module stands for its trainable variables."""
        if not is_module(item):
            yield item
            return
        self.state.add(variables := weights_of(item))
        yield from filter(nests.is_float, variables)
