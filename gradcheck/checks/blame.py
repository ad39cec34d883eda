"""`blame`: which layer, custom gradient or op makes a gradient wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.autodiff import nests, private
from gradcheck.autodiff.backends import Engine, dense, random_like, sources_of
from gradcheck.autodiff.call import Call, bind
from gradcheck.autodiff.discovery import is_library
from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.steps import Step, flatten, recording, replay, source_of
from gradcheck.checks.gradients import check
from gradcheck.checks.verdicts import NOT_FINITE_ON_KINK
from gradcheck.errors import UsageError
from gradcheck.numerics.agreement import widen
from gradcheck.numerics.problem import peak
from gradcheck.recording import recorded
from gradcheck.result import Culprit, Result, Verdict, amended


@recorded
def blame(
    fn: Any,
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    **options: Any,
) -> Result:
    """`check`, with `culprits`: the innermost layers, custom gradients or ops at fault.

    It takes the options of `check`. Each part is checked alone on the values that it received,
    so a part that is merely upstream of a fault is not named.
    """
    __tracebackhide__ = True
    result = check(fn, args, kwargs=kwargs, wrt=wrt, variables=variables, **options)
    not_finite = any(finding.cause == "non_finite" for finding in result.findings)
    not_finite |= NOT_FINITE_ON_KINK in (result.reason or "")
    if result.verdict != Verdict.FAIL and not not_finite:
        return amended(result, check="blame")
    local = {key: value for key, value in options.items() if key in ("order", "modes", "seed")}
    with bind(fn, args, kwargs, wrt, variables) as call, np.errstate(all="ignore"):
        culprits = _Inquiry(call, local, options.get("backend", "eager")).culprits(not_finite)
    if not culprits and result.findings:
        layer = isinstance(fn, keras.Layer)
        name, kind = (fn.name, "layer") if layer else (call.name, "function")
        detail = "the whole is wrong, though no part of it is wrong alone"
        culprits = [Culprit(name, source_of(fn), kind, result.findings[0].cause, detail)]
    evaluations = result.evaluations + call.evaluations
    return amended(result, check="blame", culprits=culprits, evaluations=evaluations)


def _floats(tensors: Sequence[Any]) -> list[Any]:
    return [tensor for tensor in tensors if nests.is_differentiable(tensor.dtype)]


def _finite(tensors: Sequence[Any]) -> bool:
    return all(t is None or np.isfinite(widen(to_numpy(dense(t)))).all() for t in tensors)


class _Inquiry:
    def __init__(self, call: Call, options: dict[str, Any], backend: str) -> None:
        self.call, self.options, self.backend = call, options, backend
        self.rng = np.random.default_rng(options.get("seed", 0))
        engine = Engine(call)
        self.arguments = engine.load(engine.point)
        sources = sources_of(call.leaves, self.arguments)
        with tf.GradientTape(persistent=True) as self.tape, recording(structure=True) as steps:
            self.tape.watch(sources)
            self.outputs = call(sources)
        call.state.restore()
        # The model itself says nothing about where inside it the fault is.
        whole = len(steps) == 1 and steps[0].owner is call.fn
        self.tree = steps[0].children if whole else steps
        self.flat = flatten(steps)
        self.weights = [leaf for leaf in call.leaves if leaf.variable is not None]
        self.origins = {id(tensor): tensor for tensor in self.arguments}
        self.varying = set(self.origins)
        self.used = {id(t) for t in (*self.outputs, *(t for s in self.flat for t in s.inputs))}
        self._mark_varying()

    def _mark_varying(self) -> None:
        """Finds the tensors that depend on what is differentiated by."""
        produced = {id(t) for step in self.flat if step.repeatable for t in step.outputs}
        for step in self.flat:
            for tensor in _floats(step.inputs):
                # Reading a variable leaves no step, so a read is known by its value.
                if id(tensor) not in produced and any(
                    tensor.shape == w.value.shape and np.array_equal(tensor, w.value)
                    for w in self.weights
                ):
                    self.origins[id(tensor)] = tensor
                    self.varying.add(id(tensor))
            reads = step.kind == "custom_gradient" and self.weights
            if reads or any(id(tensor) in self.varying for tensor in step.inputs):
                lists = [t for t in step.outputs if t.dtype == tf.variant]
                self.varying |= {id(t) for t in (*_floats(step.outputs), *lists)}

    def culprits(self, not_finite: bool) -> list[Culprit]:
        found = self._search(self.tree, None)
        if not_finite:
            found += self._first_non_finite()
        return list({(c.name, c.source): c for c in reversed(found)}.values())[::-1]

    def _search(self, steps: Sequence[Step], layer: Step | None) -> list[Culprit]:
        found = []
        for step in steps:
            if not step.repeatable or not _floats(step.outputs):
                continue
            result = self._check(step)
            if step.kind == "layer" and not result:
                inside = self._search(step.children, step)
                found += inside
                if inside:
                    continue
            if result is None or result.verdict != Verdict.FAIL:
                continue
            if self._matters(step) and not self._right_where_reachable(step):
                finding = result.findings[0]
                why = finding.explanation or "autodiff disagrees with finite differences"
                found.append(_culprit(step, layer, finding.cause, why))
        return found

    def _moving(self, step: Step) -> list[int]:
        floats = {id(tensor) for tensor in _floats(step.inputs)} & self.varying
        return [k for k, tensor in enumerate(step.inputs) if id(tensor) in floats]

    def _check(self, step: Step) -> Result | None:
        """The step alone, by the inputs and weights that vary. None if there are none."""
        moving = self._moving(step)
        if not moving and step.kind == "op":
            return None

        def alone(*tensors: Any) -> list[Any]:
            given = dict(zip(moving, tensors, strict=True))
            outputs = step.run(*(given.get(k, t) for k, t in enumerate(step.inputs)))
            # Some ops return scratch space beside their results.
            used = self.used
            return [new for old, new in zip(step.outputs, outputs, strict=True) if id(old) in used]

        args = [step.inputs[k] for k in moving]
        backend = "eager" if step.kind == "op" else self.backend
        try:
            with bind(alone, args) as call:
                wanted = {id(weight.variable) for weight in self.weights}
                weights = [w.variable for w in call.weights if id(w.variable) in wanted]
            small = sum(leaf.value.size for leaf in call.leaves) <= 32
            wrt = [*range(len(args)), *weights]
            exhaustive = None if small or step.kind == "custom_gradient" else False
            return check(
                alone, args, wrt=wrt, backend=backend, exhaustive=exhaustive, **self.options
            )
        except (UsageError, tf.errors.OpError):
            return None

    def _matters(self, step: Step) -> bool:
        """Whether the model's output has a slope in this step's output.

        It has none in the maximum that a softmax subtracts, so stopping that gradient is right.
        """
        results = _floats(step.outputs)
        inner = flatten([step])
        later = self.flat[self.flat.index(inner[-1]) + 1 :] if inner else self.flat

        def rest(*tensors: Any) -> list[Any]:
            values = replay(
                later, {id(old): new for old, new in zip(results, tensors, strict=True)}
            )
            return [tf.stop_gradient(values.get(id(output), output)) for output in self.outputs]

        try:
            verdict = check(rest, results, exhaustive=False)
        except Exception:
            return True
        return verdict.verdict == Verdict.FAIL or (not verdict and step.name != "StopGradient")

    def _right_where_reachable(self, step: Step) -> bool:
        """Whether an op is right along the directions that its input can take here.

        Cholesky's gradient holds for symmetric changes only, and that is all it ever sees.
        """
        if step.kind != "op":
            return False
        earlier, moving = self.flat[: self.flat.index(step)], self._moving(step)

        def nearby() -> dict[int, Any]:
            changed = {}
            for key, tensor in self.origins.items():
                value = to_numpy(tensor)
                shift = random_like([value], self.rng)[0] * ((peak(widen(value)) or 1.0) / 64)
                changed[key] = tf.constant(np.asarray(value + shift).astype(value.dtype))
            return replay(earlier, changed)

        def along(amounts: Any) -> list[Any]:
            inputs = list(step.inputs)
            for k in moving:
                for number, values in enumerate(points):
                    change = values.get(id(step.inputs[k]), step.inputs[k]) - step.inputs[k]
                    inputs[k] += tf.cast(amounts[number], change.dtype) * change
            return step.run(*inputs)

        with contextlib.suppress(Exception):
            points = [nearby() for _ in range(3)]
            result = check(along, np.zeros(3), **self.options)
            return bool(result) and not result.zero
        return False

    def _first_non_finite(self) -> list[Culprit]:
        """The steps that receive a finite gradient and hand on one that is not."""
        steps = [s for s in self.flat if s.repeatable and self._moving(s) and _floats(s.outputs)]
        seeds = [tf.constant(u) for u in random_like(self.call.outputs, self.rng)]
        received = self.tape.gradient(self.outputs, [_floats(s.outputs) for s in steps], seeds)
        layers, found = _enclosing_layers(self.tree, None), []
        for step, upstream in zip(steps, received, strict=True):
            if not _finite(upstream) or all(u is None for u in upstream):
                continue
            sources = [step.inputs[k] for k in self._moving(step)]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                outputs = _floats(step.run(*step.inputs))
            live = [(y, dense(u)) for y, u in zip(outputs, upstream, strict=True) if u is not None]
            if not _finite(tape.gradient([y for y, _ in live], sources, [u for _, u in live])):
                why = "the gradient first stops being finite here"
                found.append(_culprit(step, layers[step], "non_finite", why))
        return found


def _enclosing_layers(steps: Sequence[Step], layer: Step | None) -> dict[Step, Step | None]:
    found: dict[Step, Step | None] = {}
    for step in steps:
        found |= _enclosing_layers(step.children, step) if step.kind == "layer" else {step: layer}
    return found


def _culprit(step: Step, layer: Step | None, cause: str, why: str) -> Culprit:
    """A fault inside a layer goes by the layer's name, which tells its instances apart."""
    source, rule = step.source, private.registered_gradients().get(step.name)
    if step.kind == "op" and rule is not None and not is_library(rule.__module__):
        why += f" (its gradient is registered at {source_of(rule)})"
    if layer is None or step.kind == "layer":
        return Culprit(step.name, source, step.kind, cause, why)
    part = f"{step.kind.replace('_', ' ')} '{step.name}'"
    return Culprit(layer.name, source or layer.source, "layer", cause, f"in {part}, {why}")
