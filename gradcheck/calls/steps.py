"""Binds a training step: finds its state, the weights to check, and a way to run it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.choice import framework_of
from gradcheck.calls.step_engine import StepEngine
from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.discovery import reachable_state
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.keras.models import Batch
from gradcheck.frameworks.loading import load
from gradcheck.frameworks.nests import unwrap
from gradcheck.frameworks.training import Training
from gradcheck.numerics.layout import Array


def training_of(step: Any, batch: Batch, loss: Any, framework: str | None = None) -> Training:
    """A Keras model takes the data of any framework, as `fit` does."""
    __tracebackhide__ = True
    own = load(framework_of(framework, step, () if is_layer(step) else batch))
    return own.training_class(own, step, batch, loss)


@contextmanager
def bound_loss(training: Training) -> Iterator[Call]:
    __tracebackhide__ = True
    framework = training.framework
    found = reachable_state(framework, training.step, training.own_loss)
    floats = list(filter(nests.is_float, found))
    # Keras may freeze its own variable, and leave the one behind it marked trainable.
    frozen = {id(unwrap(v)) for v in floats if not getattr(v, "trainable", True)}
    training.weights = [v for v in map(unwrap, floats) if id(v) not in frozen]
    options: dict[str, Any] = {"state": found, "runs_optimizers": True, "framework": framework.name}
    with training.prepared(), bind(training.objective, (), own_stream=True, **options) as call:
        call.drop_losses("")
        call.notes.clear()
        call.output_names, call.model, call.name = ["loss"], training.step, training.name
        call.state.add(call.reachable(training.step))
        call.examples = training.examples
        yield call


@contextmanager
def bound_step(
    training: Training, wrt: Any, clip: Any
) -> Iterator[tuple[StepEngine, dict[int, Array]]]:
    """With what the step applies. What does not run eagerly is tried in a graph."""
    __tracebackhide__ = True
    errors: list[Exception] = []
    for training.in_a_graph in training.ways:  # noqa: B020
        with ExitStack() as stack:
            try:
                call = stack.enter_context(bound_loss(training))
                training.weights += [leaf.variable for leaf in call.weights]
                applied = (engine := StepEngine(call, training, clip)).applied()
                if training.latest.by_hand and wrt is None:
                    _leave_copies_out(engine, applied)
                    applied = engine.applied()
            except training.framework.kernels.cannot_run as error:
                errors.append(error)
                if len(errors) == len(training.ways) or isinstance(error, UsageError):
                    raise errors[0] from None
                continue
            if not applied and not training.latest.ran_empty:
                raise UsageError(
                    f"the step of '{training.name}' hands no gradient to an optimizer, and assigns "
                    "to no trainable weight. If it does so only on some steps, check it just "
                    "before one"
                )
            _choose_weights(call, training, wrt)
            yield engine, applied
            return


def _leave_copies_out(engine: StepEngine, written: dict[int, Array]) -> None:
    """A moving average of the weights is assigned by hand too, but descends nothing."""
    call, training = engine.call, engine.training
    copies = engine.unread(written)
    training.weights = [weight for weight in training.weights if id(weight) not in copies]
    call.leaves = call.weights = [v for v in call.weights if id(v.variable) not in copies]


def _choose_weights(call: Call, training: Training, wrt: Any) -> None:
    """In the model's order: those that the loss reads, and unless it is given, those updated."""
    weights = filter(call.state.trainable, training.weights)
    known = list(weights) if training.model is None else training.model.trainable_weights
    stepped = [] if training.own_loss else list(training.latest.variables.values())
    call.state.add([*known, *stepped])
    if wrt is None:
        everything = call.select(
            "wrt", [*known, *(leaf.variable for leaf in call.weights), *stepped]
        )
        used = {id(leaf.variable) for leaf in call.weights}.union(id(unwrap(v)) for v in stepped)
        slopes = [leaf for leaf in everything if call.state.takes_a_slope(leaf.variable)]
        call.leaves = [leaf for leaf in slopes if id(leaf.variable) in used]
        own = slopes if training.model is not None and not training.own_loss else []
        training.unused = [leaf.name for leaf in own if id(leaf.variable) not in used]
    else:
        call.leaves = call.select("wrt", wrt)
    if not call.leaves:
        raise UsageError("no weight to check: wrt is empty, or the loss reads no trainable weight")
