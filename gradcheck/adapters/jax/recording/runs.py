"""Records an engine's run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gradcheck.adapters.jax.binding.state import state_of
from gradcheck.adapters.jax.recording.groups import Traces
from gradcheck.adapters.jax.recording.outline import outline_of
from gradcheck.adapters.jax.recording.recorder import Recorder
from gradcheck.adapters.jax.recording.tracing import Layers, traced
from gradcheck.frameworks.engine import Engine, Keep
from gradcheck.frameworks.state import Watch
from gradcheck.program.program import Recording

# A proof records a function again at other points, where the trace is the same.
_traces: weakref.WeakKeyDictionary[Engine, tuple[Any, Layers]] = weakref.WeakKeyDictionary()
_traces_of_rules: weakref.WeakKeyDictionary[Engine, Traces] = weakref.WeakKeyDictionary()


def record(engine: Engine, tensors: list[Any], vectors: list[Any], keep: Keep) -> Recording:
    # Forward mode is traced together with the function, so its custom rules do not show.
    whole = engine.mode == "forward"
    present: list[bool] = []

    def with_derivative(*given: Any) -> list[Any]:
        outputs, found = engine.differentiate(
            list(given[: len(tensors)]), list(given[len(tensors) :])
        )
        present[:] = [tensor is not None for tensor in found]
        return [*outputs, *(tensor for tensor in found if tensor is not None)]

    if whole:
        jaxpr, layers, _ = _traced(with_derivative, [*tensors, *vectors])
    elif (known := _traces.get(engine)) is None:
        jaxpr, layers, everywhere = _traced(lambda *sources: engine.function(sources), tensors)
        _traces.update({engine: (jaxpr, layers)} if everywhere else {})
    else:
        jaxpr, layers = known
    engine.function.root.state.restore()  # variables may hold tracers
    if Keep.VALUES in keep:
        engine.function.root.require_room(watch=_activations(jaxpr))
    recorder = Recorder(
        keep, layers, _traces_of_rules.setdefault(engine, {}), exact_literals=not whole
    )
    sources = [recorder.value(t, varies=True) for t in tensors]
    numbered = [*map(recorder.vector, vectors)]
    recorder.leaves.update({k: position for position, k in enumerate(sources)})
    if whole:
        results = recorder.copied(recorder.walk(jaxpr, [*sources, *numbered], True))
        count, rest = len(results) - sum(present), iter(results[len(results) - sum(present) :])
        found = [next(rest) if is_there else None for is_there in present]
        outputs = results[:count]
    else:
        wanted = range(len(sources)) if engine.wanted is None else engine.wanted
        recorder.active.update(sources[position] for position in wanted)
        outputs = recorder.copied(recorder.walk(jaxpr, sources, True))
        gradients = recorder.backward(outputs, numbered)
        found = [gradients.get(k) for k in sources]
    recording = recorder.recording(numbered, outputs, found, stands_in=True, saw_graphs=whole)
    if any(op.name == "empty" for op in recording.program.ops):
        state_of(engine.function).leaves_memory_unwritten = True
    return recording


def _activations(closed: Any) -> Watch:
    """Only the trace shows them, since nothing listens to the ops of a first run in JAX."""
    outlines = list(map(outline_of, closed.eqns))
    largest = max((outline.largest for outline in outlines), default=0)
    return Watch(entries=sum(outline.work for outline in outlines), largest=largest)


def _traced(function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, Layers, bool]:
    with (layers := Layers()).marked():
        jaxpr, everywhere = traced(function, inputs)
    return jaxpr, layers, everywhere
