"""`check_reversible`: an inverse, and a backward pass that works from the outputs alone."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import Runner, Slot, gradient_slots, or_zeros, state_variables
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.errors import UsageError, require_callable, require_count
from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.modules import entry_of, module_of, weights_of
from gradcheck.frameworks.nests import to_numpy, unwrap
from gradcheck.numerics.compare import Slack, compare, require_slack
from gradcheck.numerics.layout import Array, epsilon, is_inexact, widen
from gradcheck.numerics.sampling import random_like
from gradcheck.pipeline.baseline import Baseline, inner_eps
from gradcheck.pipeline.two_runs import Pair, differ, tally, usual_rounding
from gradcheck.results.inconclusive import RANDOM_REMEDY, cannot_run, inconclusive
from gradcheck.results.result import Result, amended
from gradcheck.text import listing

_TWICE = "the backward pass updates it again; save and restore it around the recomputation"


@announced
def check_reversible(
    forward: Any,
    inverse: Any,
    args: Any = (),
    *,
    backward: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    variables: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Checks that `inverse(y)` recovers the input, and that `backward(y, dy)` equals the tape.

    `backward` returns `dx`, `(dx, dw)` or `(x, dx, dw)`. `dw` follows the trainable variables,
    or the variables that are returned with it. Both functions get the `kwargs` that they take.
    """
    __tracebackhide__ = True
    require_callable("forward", forward)
    require_callable("inverse", inverse)
    if backward is not None:
        require_callable("backward", backward)
    require_count("seed", seed, 0)
    slack = require_slack(rtol, atol)
    with (
        bind(forward, args, kwargs, None, variables, framework=framework) as call,
        np.errstate(all="ignore"),
    ):
        call.require_leaves()
        call.drop_losses("an inverse has no part in them")
        call.state.add(call.reachable(inverse, backward))
        result = _Reversal(call, np.random.default_rng(seed)).judge(inverse, backward, slack)
    return described(result, call, check="reversible", rtol=rtol, atol=atol, seed=seed)


class _Reversal:
    """One forward pass, and the comparisons of what is computed back from its output."""

    def __init__(self, call: Call, rng: np.random.Generator) -> None:
        self.call, self.rng = call, rng
        self.inputs = [leaf for leaf in call.leaves if leaf.argument in call.names]
        call.state.restore()
        self.raw = call.raw()
        self.y = [np.array(to_numpy(y)) for _, y in nests.output_tensors(self.raw, call.framework)]
        self.after_forward = call.framework.state_class()
        self.after_forward.add(call.state.variables.values())
        self.notes: list[str] = []
        self.left_out = 0

    def judge(self, inverse: Any, backward: Any, slack: Slack) -> Result:
        __tracebackhide__ = True
        call = self.call
        if not all(np.isfinite(widen(y)).all() for y in self.y):
            return inconclusive("non_finite", "the output is not finite. Choose other inputs")
        for first, second in zip(call.outputs, self.y, strict=True):
            if differ(first, second):
                return inconclusive("random", RANDOM_REMEDY)

        def invert(y: Sequence[Array], _: Sequence[Array]) -> list[Array]:
            found = nests.output_tensors(self._apply("inverse", inverse, [y]), call.framework)
            if not 0 < len(found) <= len(self.inputs):
                raise UsageError(
                    f"inverse returns {len(found)} float tensors: return the "
                    f"{len(self.inputs)} that forward takes"
                )
            return [to_numpy(tensor) for _, tensor in found]

        recovered = self.inputs[: len(inverted := invert(self.y, []))]
        if changed := [pair.slot.name for pair in self._state_changes()]:
            self.notes.append(f"note: the inverse updates {listing(changed)} a second time")
        slots = [Slot(leaf.name, "reconstruction") for leaf in recovered]
        pairs = self._pairs(
            Baseline(invert, self.y, [], self.rng, inverted),
            slots,
            [leaf.value for leaf in recovered],
        )
        details = {"reconstruction_error": max(_largest_gap(pair) for pair in pairs)}
        cotangents, runner = random_like(self.y, self.rng), Runner(call)
        try:
            taped = runner(runner.point, cotangents)
        except call.framework.kernels.cannot_run() as error:
            if backward is not None:
                return cannot_run("under a tape", error)
        else:
            pairs += self._state_changes()
            if backward is not None:
                gradients = [t for s, t in zip(runner.slots(), taped, strict=True) if s.is_gradient]
                pairs += self._backward(backward, cotangents, gradients)
        eps = max(epsilon(y.dtype) for y in self.y)
        result = tally(pairs, ("from the output", "expected"), slack, eps)
        left_out = result.left_out + self.left_out
        return amended(result, notes=result.notes + self.notes, details=details, left_out=left_out)

    def _pairs(self, baseline: Baseline, slots: list[Slot], expected: list[Array]) -> list[Pair]:
        """The bound is how far rounding the output moves what is computed from it."""
        pairs = baseline.pairs(slots, expected, lambda: inner_eps(Engine(self.call)))
        return [replace(pair, actual=pair.expected, expected=pair.actual) for pair in pairs]

    def _backward(self, backward: Any, cotangents: list[Array], taped: list[Array]) -> list[Pair]:
        leaves = self.call.leaves
        given, gradients = self._match(self._apply("backward", backward, [self.y, cotangents]))
        twice = self._state_changes()
        if missing := [leaf for leaf in leaves if leaf not in gradients]:
            names = listing([leaf.name for leaf in missing])
            self.notes.append(f"left out, as backward does not return their gradients: {names}")
            self.left_out += sum(leaf.value.size for leaf in missing)

        def run(y: Sequence[Array], dy: Sequence[Array]) -> list[Array]:
            return _arrays(*self._match(self._apply("backward", backward, [y, dy])))

        slots = [Slot(leaf.name, "reconstruction", "from backward") for leaf in given]
        expected = [leaf.value for leaf in given] + [taped[leaves.index(v)] for v in gradients]
        baseline = Baseline(run, self.y, cotangents, self.rng, _arrays(given, gradients))
        return self._pairs(baseline, slots + gradient_slots(list(gradients)), expected) + twice

    def _state_changes(self) -> list[Pair]:
        """The float variables that differ from what the forward pass left."""
        pairs = []
        for variable in state_variables(self.call).values():
            now, once = to_numpy(variable), self.after_forward.saved_value(variable)
            if is_inexact(now) and compare(now, once, allowed := usual_rounding(once)).disagrees:
                slot = Slot(self.call.state.name(variable), "state")
                pairs.append(Pair(slot, now, once, allowed, cause=("updated_twice", _TWICE)))
        return pairs

    def _apply(self, role: str, fn: Any, groups: list[Sequence[Array]]) -> Any:
        """Calls `fn` on the outputs (and upstream gradients), whole or one argument each."""
        __tracebackhide__ = True
        self.after_forward.restore()
        whole = [self._like_output(arrays) for arrays in groups]
        args, kwargs = self.call.arguments({})
        forms = [whole]
        if isinstance(self.raw, list | tuple):
            forms.insert(len(args) == 1, [item for group in whole for item in group])
        forms += [form + args[k:] for k in reversed(range(1, len(args))) for form in forms]
        try:
            signature = inspect.signature(entry_of(fn))
        except (TypeError, ValueError):
            return fn(*forms[0])
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            kwargs = {name: value for name, value in kwargs.items() if name in signature.parameters}
        optional = [p.default is not p.empty for p in signature.parameters.values()]
        forms.sort(key=lambda form: any(optional[: len(form)]))
        for form in forms:
            try:
                signature.bind(*form, **kwargs)
            except TypeError:
                continue
            return fn(*form, **kwargs)
        wanted = "the output" if role == "inverse" else "the output and the upstream gradient"
        raise UsageError(f"{role} has the signature {signature}: it must take {wanted}")

    def _like_output(self, arrays: Sequence[Array]) -> Any:
        given = dict(zip(self.call.output_names, arrays, strict=True))
        return nests.map_leaves(
            lambda path, y: (
                nests.with_values(y, self.call.framework.tensor(given[path], y))
                if path in given
                else y
            ),
            self.raw,
            "output",
        )

    def _match(self, returned: Any) -> tuple[dict[Leaf, Any], dict[Leaf, Any]]:
        """What `backward` returned: the inputs themselves, if it did, and the gradients.

        A keyword input has no place among them, so its gradient counts as None.
        """
        weights, inputs = self.call.weights, self.inputs
        by_key: dict[Any, Any] = {leaf.name: leaf.variable for leaf in weights}
        last = returned[-1] if isinstance(returned, list | tuple) and returned else None
        if isinstance(last, Mapping) and all(
            k in by_key or nests.is_variable(k) or hasattr(k, "deref") for k in last
        ):
            keys = [key.deref() if hasattr(key, "deref") else by_key.get(key, key) for key in last]
            returned = [*returned[:-1], list(last.values()), keys]
        items = [leaf for _, leaf in nests.leaves(returned, "")]
        tensors = [item for item in items if not nests.is_variable(item)]
        orders = [[item for item in items if nests.is_variable(item)]]
        if not orders[0]:
            module = module_of(self.call.fn)
            own = [] if module is None else [weights_of(module), getattr(module, "weights", [])]
            orders = [*own, [leaf.variable for leaf in weights], []]
        layouts = [(order, n) for order in orders for n in (1, 2)]
        layouts = [(o, n) for o, n in layouts if len(tensors) == n * len(inputs) + len(o)]
        if not layouts:
            raise UsageError(
                f"backward returns {len(tensors)} tensors for {len(inputs)} inputs and "
                f"{len(weights)} weights: return dx, (dx, dw) or (x, dx, dw)"
            )

        def misfits(layout: tuple[list[Any], int]) -> int:
            pairs = zip(tensors[::-1], layout[0][::-1], strict=False)
            return sum(g is not None and tuple(g.shape) != tuple(v.shape) for g, v in pairs)

        order, copies = min(layouts, key=misfits)
        start = (copies - 1) * len(inputs)
        found = dict(zip(inputs, tensors[start:], strict=False))
        by_id = dict(zip(map(id, map(unwrap, order)), tensors[copies * len(inputs) :], strict=True))
        found |= {v: None for v in self.call.leaves if v.argument is not None and v not in found}
        found |= {leaf: by_id.get(id(leaf.variable)) for leaf in weights if order}
        given = zip(inputs, tensors[:start], strict=False)
        return {leaf: tensor for leaf, tensor in given if tensor is not None}, found


def _arrays(*parts: dict[Leaf, Any]) -> list[Array]:
    found = [t for part in parts for t in part.values()]
    return or_zeros(found, [leaf.value for part in parts for leaf in part])


def _largest_gap(pair: Pair) -> float:
    if pair.actual.shape != pair.expected.shape:
        return float("inf")
    return float(np.abs(widen(pair.actual) - widen(pair.expected)).max(initial=0.0))
