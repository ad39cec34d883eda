"""Takes the ops in `intended` at their word, by cutting them out of a function.

Such an op's outputs become inputs of the whole, and its inputs become outputs. So all that lies
before it and after it is still judged.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradcheck.calls.call import BoundFunction, Call
from gradcheck.calls.engine import Engine
from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.modules import is_module, title_of
from gradcheck.frameworks.protocol import STOP, Around, Interceptor, Site
from gradcheck.frameworks.signatures import as_list, name_of


def _names(call: Call, item: Any, site: Site) -> bool:
    """Whether an item of `intended` stands for a place."""
    if isinstance(item := call.framework.identity_of(item), str):
        return item in site.names
    if isinstance(item, type) and isinstance(site.subject, item):
        return True
    return site.subject is item or (hasattr(item, "__self__") and bool(site.subject == item))


def _run(call: Call, interceptor: Interceptor, around: Around) -> None:
    engine = Engine(call)
    sources = engine.sources(engine.load(engine.point))
    with call.framework.running():
        interceptor(sources, around)
    call.state.restore()


class Cut(BoundFunction):
    """A call without the ops that are `chosen`."""

    def __init__(
        self, call: Call, chosen: Callable[[Site], bool], items: Sequence[Any] = ()
    ) -> None:
        """`items` has the modules and op types to look out for, besides layers and rules."""
        self.root, self._chosen = call, chosen
        self.interceptor = call.framework.interceptor_class(call, items)
        self.sites: list[Site] = []
        self._results: list[Any] = []
        self._free: list[list[bool]] = []  # for each site, which of its results are new inputs
        self._own_leaves, self.added = list(call.leaves), list[Leaf]()
        _run(call, self.interceptor, self._first_call)
        self.leaves = self._own_leaves + self.added
        self.output_names, self.outputs = [], []
        self.outputs = Engine(self).values([leaf.value for leaf in self.leaves])
        call.state.restore()

    @property
    def names(self) -> list[str]:
        """Of the ops that were cut out, each once."""
        return list(dict.fromkeys(site.names[0] for site in self.sites))

    @property
    def has_rules(self) -> bool:
        """Whether anything but stops was cut out."""
        return any(STOP not in site.names for site in self.sites)

    def _floats(self, nest: Any) -> list[Any]:
        found = (leaf for _, leaf in nests.leaves(nest, "") if nests.is_float(leaf))
        return [nests.values_of(leaf, self.root.framework) for leaf in found]

    def _with_floats(self, nest: Any, change: Callable[[Any], Any]) -> Any:
        def one(_: str, leaf: Any) -> Any:
            if not nests.is_float(leaf):
                return leaf
            return nests.with_values(leaf, change(nests.values_of(leaf, self.root.framework)))

        return nests.map_leaves(one, nest, "")

    def _first_call(self, site: Site, arguments: Any, proceed: Callable[[], Any]) -> Any:
        if self._results and self._results[-1] is None or not self._chosen(site):
            return proceed()  # what lies inside a chosen op goes with it
        self.sites.append(site)
        self._results.append(None)
        result, framework = proceed(), self.root.framework
        kept = self._with_floats(result, lambda t: framework.tensor(framework.numbers(t), t))
        self._results[-1] = [kept]
        # A result that gets no gradient, as under `no_grad`, is a constant and no new input.
        self._free.append([self._gets_a_gradient(site, t) for t in self._floats(result)])
        for tensor in itertools.compress(self._floats(kept), self._free[-1]):
            name = f"output({self._title(len(self.sites) - 1)})"
            name += "'" * sum(leaf.name.rstrip("'") == name for leaf in self.added)
            self.added.append(Leaf(name, nests.to_numpy(tensor), None, name, tensor))
        return result

    def _gets_a_gradient(self, site: Site, result: Any) -> bool:
        framework = self.root.framework
        if STOP in site.names:
            return False
        return not framework.marks_inputs or framework.needs_gradient(result)

    def _title(self, number: int) -> str:
        name = self.sites[number].names[0]
        earlier = sum(site.names[0] == name for site in self.sites[:number])
        return f"{name}#{earlier + 1}" if earlier else name

    def __call__(self, sources: Sequence[Any]) -> list[Any]:
        fed, taken, count = iter(sources[len(self._own_leaves) :]), list[tuple[str, Any]](), 0

        def around(site: Site, arguments: Any, proceed: Callable[[], Any]) -> Any:
            nonlocal count
            if not self._chosen(site):
                return proceed()
            if count >= len(self.sites) or site.names != self.sites[count].names:
                raise ValueError("the intended ops are not those of the first run")
            (result,), free, title = self._results[count], self._free[count], self._title(count)
            count, framework = count + 1, self.root.framework
            inputs = enumerate(map(framework.renewed, self._floats(arguments)))
            taken.extend((f"input({title})" + "'" * k, t) for k, t in inputs)
            is_free = iter(free)
            return self._with_floats(
                result, lambda old: framework.as_argument(next(fed) if next(is_free) else old)
            )

        named = self.interceptor(sources[: len(self._own_leaves)], around) + taken
        self.output_names = self.output_names or [name for name, _ in named]
        return [tensor for _, tensor in named]


class Uncut(BoundFunction):
    """The whole call, run in the way that a cut runs it."""

    def __init__(self, cut: Cut) -> None:
        self.root, self._interceptor = cut.root, cut.interceptor
        self.leaves = cut.leaves[: len(cut.leaves) - len(cut.added)]
        self.output_names, self.outputs = cut.root.output_names, cut.root.outputs

    def __call__(self, sources: Sequence[Any]) -> list[Any]:
        return [
            tensor for _, tensor in self._interceptor(sources, lambda _, __, proceed: proceed())
        ]


def to_cut(call: Call, intended: Any) -> list[Any]:
    """What is listed, and what the framework defines to differ from its slope."""
    return [*as_list(intended), *call.watch.on_purpose]


def without_intended(call: Call, intended: Any) -> Cut:
    __tracebackhide__ = True
    items, every = as_list(intended), to_cut(call, intended)

    def chosen(site: Site) -> bool:
        return any(_names(call, item, site) for item in every)

    cut = Cut(call, chosen, every)
    if not all(any(_names(call, item, site) for site in cut.sites) for item in items):
        matched = matching(call, items)  # an item may lie inside another
        for item in (item for item in items if not any(item is each for each in matched)):
            refuse_unmatched(item)
    return cut


def refuse_unmatched(item: Any) -> None:
    name = item if isinstance(item, str) else (title_of if is_module(item) else name_of)(item)
    raise UsageError(
        f"intended names {name!r}, which matches no op that ran: list 'stop_gradient', "
        "custom-gradient functions, layers, or names as `blame` prints them"
    )


def matching(call: Call, items: Sequence[Any]) -> list[Any]:
    """Those of the items of `intended` that stand for something which this call runs."""
    sites = sites_of(call, call.framework.interceptor_class(call, items)) if items else []
    return [item for item in items if any(_names(call, item, site) for site in sites)]


def sites_of(call: Call, interceptor: Interceptor | None = None) -> list[Site]:
    """Every stop and custom gradient that a call runs, and all that `interceptor` looks for."""
    found: list[Site] = []

    def note(site: Site, arguments: Any, proceed: Callable[[], Any]) -> Any:
        found.append(site)
        return proceed()

    _run(call, interceptor or call.framework.interceptor_class(call, ()), note)
    return found


def without_own_surrogates(reference: Call, call: Call, intended: Any) -> Cut:
    """A reference without the intended ops, and the stops and rules that it alone has."""
    shared, items = {site.code for site in sites_of(call)}, to_cut(reference, intended)

    def chosen(site: Site) -> bool:
        alone = site.code is not None and site.code not in shared
        return alone or any(_names(reference, item, site) for item in items)

    return Cut(reference, chosen, items)
